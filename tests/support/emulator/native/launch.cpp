// Kernel launches, and what the code that nvcc generates calls around them.
#include "launch.h"

static std::atomic<LaunchObserver> launch_observer;

API void emulatorObserveLaunches(LaunchObserver observer) { launch_observer = observer; }

static cudaError_t launch_in_driver(const DriverLaunch& call, cudaStream_t stream, Task task) {
    static const Time host_time = setting("EMULATOR_LAUNCH_US") * MICROSECOND;
    Time busy_until = now() + host_time;
    int device = current_ordinal();
    bool is_graph = call.callback == GRAPH_LAUNCH.callback;
    TRY(is_graph ? SCRIPTED(cuGraphLaunch, device) : SCRIPTED(cuLaunchKernel, device));
    while (now() < busy_until) continue;
    return enqueue(stream, std::move(task));
}

cudaError_t launch(const DriverLaunch& call, cudaStream_t stream, Task task) {
    static auto &launches = counter("launches"), &launch_time = counter("launch_ns");
    LaunchObserver observer = launch_observer;
    if (observer) observer(call, nullptr);
    Time began = now();
    cudaError_t result = launch_in_driver(call, stream, std::move(task));
    launch_time += now() - began;
    launches++;
    if (observer) observer(call, &result);
    return result;
}

Task kernel_lasting(Time duration) {
    return [duration](Time start) { return start + duration; };
}

// These are the kernels of torch.cuda._sleep, whose first argument is a number of cycles.
static auto& spin_kernels = immortal<std::set<const void*>>();
static auto& spin_kernels_lock = immortal<std::mutex>();

static Task kernel_of(const void* function, void** arguments) {
    static const Time usual = setting("EMULATOR_KERNEL_US") * MICROSECOND;
    std::lock_guard guard(spin_kernels_lock);
    return kernel_lasting(spin_kernels.count(function) ? *(int64_t*)arguments[0] : usual);
}

API cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                                 cudaStream_t stream) {
    return runtime_call(
        __func__, [&] { return launch(KERNEL_LAUNCH, stream, kernel_of(function, arguments)); });
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function,
                                    void** arguments) {
    return runtime_call(__func__, [&] {
        return launch(EXTENDED_LAUNCH, configuration->stream, kernel_of(function, arguments));
    });
}

API cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = attributes->binaryVersion = 80;
    attributes->numRegs = 32;
    return cudaSuccess;
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                       int, size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

// A library registers its kernels as it is loaded, which must not initialise CUDA.
API void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

API void __cudaRegisterFatBinaryEnd() {}
API void __cudaUnregisterFatBinary() {}
API void __cudaRegisterVar() {}

API void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
    if (!strstr(name, "spin_kernel")) return;
    std::lock_guard guard(spin_kernels_lock);
    spin_kernels.insert(function);
}

// `kernel<<<...>>>()` pushes its configuration, and the kernel's stub pops it and launches.
static thread_local cudaLaunchConfig_t pushed;

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                         cudaStream_t stream) {
    pushed = {grid, block, shared, stream};
    return 0;
}

API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                           cudaStream_t* stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

API cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return cudaSuccess;
}

API cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                   size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
