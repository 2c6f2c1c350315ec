// The runtime's lazy initialisation, its current device and its errors.
#include "context.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

static thread_local cudaError_t last_error;

static cudaError_t initialise_once() {
    // As with a real driver, a process that is forked after this cannot use CUDA.
    pthread_atfork(nullptr, nullptr, [] { context_error = cudaErrorInitializationError; });
    return cudaError_t(cuInit(0));
}

cudaError_t initialise() {
    static const cudaError_t result = initialise_once();
    return context_error == cudaErrorInitializationError ? cudaErrorInitializationError : result;
}

static cudaError_t use_primary_context(int ordinal, const char* call) {
    static auto& lock = immortal<std::mutex>();
    static auto& retained = immortal<std::map<int, CUcontext>>();
    std::lock_guard guard(lock);
    CUcontext& context = retained[ordinal];
    if (!context) {
        TRY(cudaError_t(cuDevicePrimaryCtxRetain(&context, ordinal)));
        counter("contexts")++;
        log_record({.kind = "context", .name = call});
    }
    return cudaError_t(cuCtxSetCurrent(context));
}

cudaError_t bind_context(const char* call) {
    TRY(initialise());
    if (current_ordinal() < 0) TRY(use_primary_context(0, call));
    return cudaError_t(context_error);
}

cudaError_t remember(cudaError_t result) {
    if (result && result != cudaErrorNotReady) last_error = result;
    return result;
}

API void emulatorFault(cudaError_t error) { context_error = error; }

API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

API cudaError_t cudaPeekAtLastError() { return last_error; }

API cudaError_t cudaGetDevice(int* ordinal) {
    TRY(remember(initialise()));
    *ordinal = std::max(current_ordinal(), 0);
    return cudaSuccess;
}

// Since CUDA 12, choosing a device creates its context.
API cudaError_t cudaSetDevice(int ordinal) {
    TRY(remember(initialise()));
    return remember(use_primary_context(ordinal, __func__));
}
