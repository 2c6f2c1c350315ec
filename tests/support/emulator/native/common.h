// What every part of the emulator needs: the clock, the settings and two macros.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>

// Marks a function that stands in for one of NVIDIA's.
#define API extern "C"

// Returns from the caller if the call fails.
#define TRY(call)                                         \
    do {                                                  \
        if (cudaError_t failure = (call)) return failure; \
    } while (0)

// Nanoseconds of CLOCK_MONOTONIC. Hosts and devices of all ranks share this clock.
using Time = int64_t;
constexpr Time MICROSECOND = 1000, SECOND = 1000000000;

inline Time now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

inline void sleep_until(Time deadline) {
    timespec time{deadline / SECOND, deadline % SECOND};
    while (now() < deadline) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr);
}

// Reads a variable of `Emulator.job_env`. The defaults are in environment.py.
inline double setting(const char* name) {
    const char* text = getenv(name);
    return text ? atof(text) : 0;
}

// Makes a global that is never destroyed, because threads still use it while the process exits.
template <class T>
T& immortal() {
    return *new T;
}
