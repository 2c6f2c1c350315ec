// How a call enters the emulator. Devices and contexts themselves are the stand-in driver's.
//
// The runtime and the driver use the same numbers for the errors that occur here, so the
// emulator's own functions return the runtime's type to both.
#pragma once
#include "truth.h"

extern "C" {
#include "cuda_emulation.h"
}

// Initialises the driver, as the runtime's first call does.
cudaError_t initialise();

// Also makes the primary context current on a thread that has none.
cudaError_t bind_context(const char* call);

// Keeps a failure for cudaGetLastError, and returns it.
cudaError_t remember(cudaError_t result);

// Plays what the test has scripted with `StandIn.fault` for a driver call on a device.
#define SCRIPTED(name, ordinal) cudaError_t(enter_on_device(CALL_##name, ordinal, #name))

// Every lambda has its own type, so each caller gets its own counter.
template <class Body>
cudaError_t counted(const char* name, Body body) {
    static auto& calls = counter(name);
    calls++;
    return body();
}

template <class Body>
cudaError_t runtime_call(const char* name, Body body) {
    cudaError_t failure = bind_context(name);
    return remember(failure ? failure : counted(name, body));
}

// A driver call creates no context, and leaves the runtime's last error alone.
template <class Body>
CUresult driver_call_without_context(const char* name, Body body) {
    return CUresult(context_error ? cudaError_t(context_error) : counted(name, body));
}

template <class Body>
CUresult driver_call(const char* name, Body body) {
    if (current_ordinal() < 0) return CUDA_ERROR_INVALID_CONTEXT;
    return driver_call_without_context(name, body);
}
