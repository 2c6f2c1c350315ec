// What the runtime says about devices. Their identity and size are the stand-in's; the limits
// that torch sizes its kernels by are the same for every board.
#include <cstdio>

#include "context.h"

constexpr int MULTIPROCESSORS = 108, SHARED_BYTES_PER_BLOCK = 48 << 10;

API cudaError_t cudaDriverGetVersion(int* version) {
    return cudaError_t(cuDriverGetVersion(version));
}

API cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

API cudaError_t cudaGetDeviceCount(int* count) {
    *count = 0;
    TRY(remember(initialise()));
    return remember(cudaError_t(cuDeviceGetCount(count)));
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = false;
    return cudaSuccess;
}

API cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int ordinal) {
    TRY(remember(initialise()));
    return remember(cudaError_t(cuDeviceGetPCIBusId(id, size, ordinal)));
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
    TRY(remember(initialise()));
    TRY(remember(cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), ordinal))));
    if (attribute == cudaDevAttrMultiProcessorCount) *value = MULTIPROCESSORS;
    if (attribute == cudaDevAttrMaxGridDimX) *value = INT32_MAX;
    if (attribute == cudaDevAttrMaxSharedMemoryPerBlock) *value = SHARED_BYTES_PER_BLOCK;
    if (attribute == cudaDevAttrClockRate) *value = 1000000;  // In kHz: a cycle is a nanosecond.
    return cudaSuccess;
}

static void describe_limits(cudaDeviceProp& device) {
    device.unifiedAddressing = true;
    device.multiProcessorCount = MULTIPROCESSORS;
    device.warpSize = 32;
    device.l2CacheSize = 40 << 20;
    device.maxBlocksPerMultiProcessor = 32;
    device.maxThreadsPerBlock = 1024;
    device.maxThreadsPerMultiProcessor = 2048;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.sharedMemPerBlock = SHARED_BYTES_PER_BLOCK;
    device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor = 163 << 10;
    device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
    device.maxThreadsDim[2] = 64;
    device.maxGridSize[0] = INT32_MAX;
    device.maxGridSize[1] = device.maxGridSize[2] = 65535;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int ordinal) {
    char bus_id[32];
    TRY(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, ordinal));
    *device = {};
    sscanf(bus_id, "%x:%x:%x", &device->pciDomainID, &device->pciBusID, &device->pciDeviceID);
    cuDeviceGetName(device->name, sizeof device->name, ordinal);
    cuDeviceGetUuid(&device->uuid, ordinal);
    cuDeviceTotalMem(&device->totalGlobalMem, ordinal);
    cudaDeviceGetAttribute(&device->major, cudaDevAttrComputeCapabilityMajor, ordinal);
    cudaDeviceGetAttribute(&device->minor, cudaDevAttrComputeCapabilityMinor, ordinal);
    describe_limits(*device);
    return cudaSuccess;
}
