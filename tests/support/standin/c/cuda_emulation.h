/* What the CUDA stand-in offers to the emulator, which builds streams and kernels on top of it. */
#pragma once
#include "layout.h"

/* Once set, this is what calls that use the context return, as after an illegal address. */
extern volatile unsigned context_error;

/* The CUDA ordinal of the device whose context is current on this thread, or -1. */
int current_ordinal(void);

/* Counts a call on that device and plays its scripted fault. */
unsigned enter_on_device(int call, int ordinal, const char *name);

/* Adds to the memory of the process's context, or takes from it. Fails if too little is free. */
unsigned charge_memory(int ordinal, long long bytes);
