// Device memory is host memory that is reserved but mostly never touched. The stand-in driver
// keeps the account, so that NVML and other processes see it.
#include <sys/mman.h>

#include <string>

#include "streams.h"

// Larger copies move no data. This is enough for the sizes and indices that ranks exchange.
constexpr size_t LARGEST_COPY = 1 << 20;

// Where memory lies, if not on the device with that ordinal.
enum { PINNED = -1, PAGEABLE = -2 };

struct Allocation {
    size_t bytes;
    int place;
};

static auto& allocations = immortal<std::map<const char*, Allocation>>();
static auto& allocations_lock = immortal<std::mutex>();

static cudaError_t refuse_during_capture(const char* call) {
    Lock lock(stream_lock);
    return check_unsafe_call(call);
}

static cudaError_t allocate(void** pointer, size_t bytes, int place) {
    *pointer = nullptr;
    TRY(refuse_during_capture("malloc"));
    if (!bytes) return cudaSuccess;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapping == MAP_FAILED) return cudaErrorMemoryAllocation;
    std::lock_guard guard(allocations_lock);
    if (place != PINNED && charge_memory(place, bytes)) {
        munmap(mapping, bytes);
        return cudaErrorMemoryAllocation;
    }
    allocations[(char*)mapping] = {bytes, place};
    log_record({.kind = "malloc", .name = place == PINNED ? "pinned" : "device", .bytes = bytes});
    *pointer = mapping;
    return cudaSuccess;
}

static cudaError_t release(void* pointer) {
    if (!pointer) return cudaSuccess;
    TRY(refuse_during_capture("free"));
    wait_for_device("free");
    std::lock_guard guard(allocations_lock);
    auto entry = allocations.extract((char*)pointer);
    if (!entry) return cudaErrorInvalidValue;
    auto [bytes, place] = entry.mapped();
    if (place != PINNED) charge_memory(place, -(long long)bytes);
    munmap(pointer, bytes);
    log_record({.kind = "free", .name = place == PINNED ? "pinned" : "device", .bytes = bytes});
    return cudaSuccess;
}

static int place_of(const void* pointer) {
    std::lock_guard guard(allocations_lock);
    auto next = allocations.upper_bound((const char*)pointer);
    if (next == allocations.begin()) return PAGEABLE;
    auto& [start, allocation] = *--next;
    return pointer < start + allocation.bytes ? allocation.place : PAGEABLE;
}

// As in CUDA, pageable memory is read before the call returns, and writing it blocks the host.
static cudaError_t copy_async(void* to, const void* from, size_t bytes, cudaStream_t stream) {
    if (bytes > LARGEST_COPY) bytes = 0;
    std::string staged((const char*)from, place_of(from) == PAGEABLE ? bytes : 0);
    TRY(enqueue(stream, [=](Time start) {
        memmove(to, staged.empty() ? from : staged.data(), bytes);
        return start;
    }));
    return place_of(to) == PAGEABLE ? synchronize_stream(stream, "pageable_copy") : cudaSuccess;
}

API cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    return runtime_call(__func__, [&] { return allocate(pointer, bytes, current_ordinal()); });
}

API cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    return runtime_call(__func__, [&] { return allocate(pointer, bytes, PINNED); });
}

API cudaError_t cudaFree(void* pointer) {
    return runtime_call(__func__, [&] { return release(pointer); });
}

API cudaError_t cudaFreeHost(void* pointer) {
    return runtime_call(__func__, [&] { return release(pointer); });
}

API cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    return runtime_call(__func__,
                        [&] { return cudaError_t(cuMemGetInfo(free_bytes, total_bytes)); });
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    TRY(remember(initialise()));
    *attributes = {};
    attributes->device = place_of(pointer);
    attributes->type = attributes->device == PAGEABLE ? cudaMemoryTypeUnregistered
                       : attributes->device == PINNED ? cudaMemoryTypeHost
                                                      : cudaMemoryTypeDevice;
    return cudaSuccess;
}

API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                cudaStream_t stream) {
    return runtime_call(__func__, [&] { return copy_async(to, from, bytes, stream); });
}

API cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                    cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    TRY(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
    return cudaStreamSynchronize(nullptr);
}

API cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
    Task fill = [=](Time start) {
        if (bytes <= LARGEST_COPY) memset(to, value, bytes);
        return start;
    };
    return runtime_call(__func__, [&] { return enqueue(stream, fill); });
}

API cudaError_t cudaMemset(void* to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, nullptr);
}
