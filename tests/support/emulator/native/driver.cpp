// The driver's calls on streams, events and modules. They take the runtime's handles, as in CUDA.
#include "launch.h"

API CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return driver_call(__func__, [&] { return create_stream(stream, flags, 0, Creator::DRIVER); });
}

API CUresult cuStreamQuery(CUstream stream) {
    return driver_call(__func__, [&] { return query_stream(stream); });
}

API CUresult cuStreamSynchronize(CUstream stream) {
    return driver_call(__func__, [&] { return synchronize_stream(stream, "stream"); });
}

API CUresult cuCtxSynchronize() {
    return driver_call(__func__, [] { return synchronize_device(); });
}

API CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return driver_call(__func__, [&] {
        *status = CUstreamCaptureStatus(capture_status(stream));
        return cudaSuccess;
    });
}

API CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return CUresult(cudaThreadExchangeStreamCaptureMode((cudaStreamCaptureMode*)mode));
}

// An event knows its context. cuda.h lists no CUDA_ERROR_INVALID_CONTEXT for this call.
API CUresult cuEventQuery(CUevent event) {
    return driver_call_without_context(__func__, [&] { return query_event(event); });
}

// cuda.h does list that error for this one, so it needs a current context.
API CUresult cuEventElapsedTime(float* milliseconds, CUevent from, CUevent to) {
    return driver_call("cuEventElapsedTime", [&] { return elapsed_time(milliseconds, from, to); });
}

// Loading code waits for every kernel that is running.
API CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return driver_call(__func__, [&] {
        if (!image) return cudaErrorInvalidValue;
        if (Lock lock(stream_lock); cudaError_t refusal = check_unsafe_call("module_load"))
            return refusal;
        log_record({.kind = "module", .name = "load"});
        wait_for_device("module_load");
        *module = CUmodule(image);
        return cudaSuccess;
    });
}

API CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
    *function = CUfunction(module);
    return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

API CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

API CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned, unsigned,
                            unsigned block_x, unsigned, unsigned, unsigned, CUstream stream, void**,
                            void**) {
    return driver_call(__func__, [&] {
        if (!function || !grid_x || !block_x) return cudaErrorInvalidValue;
        return launch(KERNEL_LAUNCH, stream, kernel_lasting(0));
    });
}

static CUresult not_emulated() { return CUDA_ERROR_NOT_SUPPORTED; }

// torch insists on finding many functions that it never calls.
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                 unsigned version, unsigned long long flags,
                                                 cudaDriverEntryPointQueryResult* status) {
    cuGetProcAddress(name, function, version, flags, nullptr);
    if (!*function) *function = (void*)not_emulated;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// Older versions of torch look those up by symbol. The label avoids cuda.h's prototype.
#define NOT_EMULATED(name)                   \
    API CUresult absent_##name() asm(#name); \
    CUresult absent_##name() { return not_emulated(); }

NOT_EMULATED(cuMemAddressFree)
NOT_EMULATED(cuMemAddressReserve)
NOT_EMULATED(cuMemCreate)
NOT_EMULATED(cuMemExportToShareableHandle)
NOT_EMULATED(cuMemGetAllocationGranularity)
NOT_EMULATED(cuMemImportFromShareableHandle)
NOT_EMULATED(cuMemMap)
NOT_EMULATED(cuMemRelease)
NOT_EMULATED(cuMemSetAccess)
NOT_EMULATED(cuMemUnmap)
NOT_EMULATED(cuMemsetD32Async)
NOT_EMULATED(cuMulticastAddDevice)
NOT_EMULATED(cuMulticastBindMem)
NOT_EMULATED(cuMulticastCreate)
NOT_EMULATED(cuStreamWriteValue32)
