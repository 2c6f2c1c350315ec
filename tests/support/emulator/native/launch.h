// Every launch passes through the driver, whoever makes it, and CUPTI sees it there.
#pragma once
#include <cupti_driver_cbid.h>

#include "streams.h"

struct DriverLaunch {
    const char* name;
    CUpti_driver_api_trace_cbid callback;
};

constexpr DriverLaunch KERNEL_LAUNCH{"cuLaunchKernel", CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel};
constexpr DriverLaunch EXTENDED_LAUNCH{"cuLaunchKernelEx",
                                       CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx};
constexpr DriverLaunch GRAPH_LAUNCH{"cuGraphLaunch", CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch};

cudaError_t launch(const DriverLaunch& call, cudaStream_t stream, Task task);

// Returns a kernel that computes nothing for that long.
Task kernel_lasting(Time duration);

// The emulated CUPTI is a library of its own, and hears of launches through this. `result` is
// null before the launch.
using LaunchObserver = void (*)(const DriverLaunch& call, const cudaError_t* result);
API void emulatorObserveLaunches(LaunchObserver observer);
