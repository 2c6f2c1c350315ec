/* What both stand-in libraries share: the scripted state, faults and the log. */
#pragma once
#define _GNU_SOURCE
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "layout.h"

#define NO_GPU (-1)
#define UNSUPPORTED LLONG_MIN

/* Starts an exported function. layout.py finds the calls by this word at the start of a line. */
#define API(name, ...) unsigned name(__VA_ARGS__)

/* Counts the call and plays its scripted fault, returning from the caller if that is an error. */
#define ENTER(name, gpu) TRY(enter(CALL_##name, gpu, #name))
#define TRY(expression)                   \
    do {                                  \
        unsigned failure_ = (expression); \
        if (failure_) return failure_;    \
    } while (0)

extern volatile State *state;

unsigned enter(int call, int gpu, const char *name);
void log_event(const char *event, int gpu, const char *detail);
long long now_us(void);

/* Fills `pids` with the live processes that hold a CUDA context on the GPU; returns how many. */
int context_owners(int gpu, long long pids[MAX_CONTEXTS]);

/* The bytes that contexts and their allocations take on the GPU: of one process, and of all. */
long long process_memory(int gpu, long long pid);
long long context_memory(int gpu);
