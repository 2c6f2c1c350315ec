/* The CUDA driver's entry points, devices, contexts and memory. */
#include "state.h"

#include <dlfcn.h>

#include "cuda_emulation.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
};
enum { MODE_DEFAULT, MODE_PROHIBITED = 2, MODE_EXCLUSIVE = 3 };
enum { ATTRIBUTE_COMPUTE_MODE = 20, ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };
enum { STACK_DEPTH = 16 };

typedef struct {
    int ordinal, references;
    volatile Context *listing;
} OpenContext, *CUcontext;

volatile unsigned context_error;
static int initialized, visible_count, visible[MAX_GPUS];
static OpenContext primaries[MAX_GPUS];
static __thread CUcontext stack[STACK_DEPTH];
static __thread int depth;

/* Both declare `gpu`, which is a position in the state. */
#define ENTER_CONTEXT(name)  \
    int gpu = current_gpu(); \
    ENTER(name, gpu);        \
    if (gpu == NO_GPU) return INVALID_CONTEXT
#define ENTER_ORDINAL(name, ordinal)                                                  \
    int gpu = (ordinal) >= 0 && (ordinal) < visible_count ? visible[ordinal] : NO_GPU; \
    ENTER(name, gpu);                                                                 \
    if (gpu == NO_GPU) return initialized ? INVALID_DEVICE : NOT_INITIALIZED
#define VALUE(name) (state->gpus[gpu].values[V_##name])

/* cuda.bindings asks for unsuffixed names; the newest version that we export answers. */
API(cuGetProcAddress_v2, const char *name, void **function, int version, uint64_t flags,
    int *status) {
    static void *self;
    char versioned[128];
    self = self ?: dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(self, versioned) ?: dlsym(self, name);
    if (status) *status = !*function;
    return SUCCESS;
}

static int find_device(const char *token, const int *present, int count) {
    char *end;
    long number = strtol(token, &end, 10);
    if (end != token) return number >= 0 && number < count ? present[number] : NO_GPU;
    for (int slot = 0; slot < count; slot++)
        if (!strncmp((char *)state->gpus[present[slot]].uuid, token, strlen(token)))
            return present[slot];
    return NO_GPU;
}

/* As in the real driver, CUDA_VISIBLE_DEVICES is read once and ends at its first bad entry. */
static void enumerate(void) {
    int present[MAX_GPUS], count = 0;
    for (int slot = 0; slot < state->gpu_count; slot++) {
        int gpu = state->cuda_order[slot];
        if (gpu != NO_GPU && !state->gpus[gpu].removed) present[count++] = gpu;
    }
    const char *selection = getenv("CUDA_VISIBLE_DEVICES");
    if (!selection) {
        memcpy(visible, present, sizeof present);
        visible_count = count;
        return;
    }
    char *tokens = strdup(selection), *rest = tokens, *token;
    while (visible_count < MAX_GPUS && (token = strsep(&rest, ",")) && *token) {
        int gpu = find_device(token, present, count);
        if (gpu == NO_GPU) break;
        visible[visible_count++] = gpu;
    }
    free(tokens);
}

API(cuInit, unsigned flags) {
    ENTER(cuInit, NO_GPU);
    if (initialized) return SUCCESS;
    log_event("cuda_init", NO_GPU, "");
    enumerate();
    initialized = visible_count > 0;
    return initialized ? SUCCESS : NO_DEVICE;
}

API(cuDriverGetVersion, int *version) {
    ENTER(cuDriverGetVersion, NO_GPU);
    *version = state->cuda_version;
    return SUCCESS;
}

API(cuGetErrorName, unsigned code, const char **name) {
    *name = "CUDA_ERROR_STAND_IN";
    return SUCCESS;
}

API(cuGetErrorString, unsigned code, const char **text) {
    *text = "stand-in error";
    return SUCCESS;
}

API(cuDeviceGetCount, int *count) {
    ENTER(cuDeviceGetCount, NO_GPU);
    *count = visible_count;
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

API(cuDeviceGet, int *device, int ordinal) {
    ENTER_ORDINAL(cuDeviceGet, ordinal);
    *device = ordinal;
    return SUCCESS;
}

API(cuDeviceGetName, char *name, int size, int ordinal) {
    ENTER_ORDINAL(cuDeviceGetName, ordinal);
    snprintf(name, size, "%s", (char *)state->gpus[gpu].name);
    return SUCCESS;
}

API(cuDeviceGetPCIBusId, char *bus_id, int size, int ordinal) {
    ENTER_ORDINAL(cuDeviceGetPCIBusId, ordinal);
    snprintf(bus_id, size, "%s", (char *)state->gpus[gpu].pci_bus_id + 4);
    return SUCCESS;
}

API(cuDeviceGetUuid_v2, unsigned char *bytes, int ordinal) {
    ENTER_ORDINAL(cuDeviceGetUuid_v2, ordinal);
    const char *digits = (char *)state->gpus[gpu].uuid + strlen("GPU");
    for (int byte = 0; byte < 16; byte++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &bytes[byte]);
    }
    return SUCCESS;
}

API(cuDeviceGetUuid, unsigned char *bytes, int ordinal) {
    return cuDeviceGetUuid_v2(bytes, ordinal);
}

/* CUDA's total leaves out the driver's reservation. */
API(cuDeviceTotalMem_v2, size_t *bytes, int ordinal) {
    ENTER_ORDINAL(cuDeviceTotalMem_v2, ordinal);
    *bytes = VALUE(memory_total) - VALUE(memory_reserved);
    return SUCCESS;
}

API(cuDeviceGetAttribute, int *value, int attribute, int ordinal) {
    ENTER_ORDINAL(cuDeviceGetAttribute, ordinal);
    *value = attribute == ATTRIBUTE_COMPUTE_MODE ? VALUE(compute_mode)
             : attribute == ATTRIBUTE_MAJOR      ? VALUE(compute_major)
             : attribute == ATTRIBUTE_MINOR      ? VALUE(compute_minor)
                                                 : 0;
    return SUCCESS;
}

/* A context takes memory and puts its process on NVML's list, as a real one does. */
static unsigned open_context(CUcontext context, int ordinal) {
    long long pids[MAX_CONTEXTS];
    int gpu = visible[ordinal];
    int users = context_owners(gpu, pids) + state->gpus[gpu].process_count;
    if (VALUE(compute_mode) == MODE_PROHIBITED || (VALUE(compute_mode) == MODE_EXCLUSIVE && users)) {
        log_event("context_refused", gpu, "");
        return DEVICE_UNAVAILABLE;
    }
    for (volatile Context *slot = state->contexts; slot < state->contexts + MAX_CONTEXTS; slot++) {
        if (!__sync_bool_compare_and_swap(&slot->pid, 0, getpid())) continue;
        slot->allocated = 0;
        slot->gpu = gpu;
        context->ordinal = ordinal;
        context->listing = slot;
        log_event("context", gpu, "");
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

static void close_context(CUcontext context) {
    context->listing->gpu = NO_GPU;
    context->listing->pid = 0;
    context->references = 0;
    log_event("context_end", visible[context->ordinal], "");
}

int current_ordinal(void) {
    CUcontext context = depth ? stack[depth - 1] : NULL;
    return context && context->references ? context->ordinal : -1;
}

static int current_gpu(void) {
    int ordinal = current_ordinal();
    return ordinal < 0 ? NO_GPU : visible[ordinal];
}

unsigned enter_on_device(int call, int ordinal, const char *name) {
    return enter(call, visible[ordinal], name);
}

static long long free_memory(int gpu) {
    return VALUE(memory_total) - VALUE(memory_reserved) - VALUE(memory_used) - context_memory(gpu);
}

unsigned charge_memory(int ordinal, long long bytes) {
    if (bytes > 0 && bytes > free_memory(visible[ordinal])) return OUT_OF_MEMORY;
    primaries[ordinal].listing->allocated += bytes;
    return SUCCESS;
}

API(cuDevicePrimaryCtxRetain, CUcontext *context, int ordinal) {
    ENTER_ORDINAL(cuDevicePrimaryCtxRetain, ordinal);
    if (!primaries[ordinal].references) TRY(open_context(&primaries[ordinal], ordinal));
    primaries[ordinal].references++;
    *context = &primaries[ordinal];
    return SUCCESS;
}

API(cuDevicePrimaryCtxRelease_v2, int ordinal) {
    ENTER_ORDINAL(cuDevicePrimaryCtxRelease_v2, ordinal);
    if (!primaries[ordinal].references) return INVALID_CONTEXT;
    if (!--primaries[ordinal].references) close_context(&primaries[ordinal]);
    return SUCCESS;
}

API(cuDevicePrimaryCtxReset_v2, int ordinal) {
    ENTER_ORDINAL(cuDevicePrimaryCtxReset_v2, ordinal);
    if (primaries[ordinal].references) close_context(&primaries[ordinal]);
    return SUCCESS;
}

API(cuDevicePrimaryCtxGetState, int ordinal, unsigned *flags, int *active) {
    ENTER_ORDINAL(cuDevicePrimaryCtxGetState, ordinal);
    *flags = 0;
    *active = primaries[ordinal].references > 0;
    return SUCCESS;
}

API(cuCtxPushCurrent_v2, CUcontext context) {
    ENTER(cuCtxPushCurrent_v2, NO_GPU);
    if (!context || depth == STACK_DEPTH) return INVALID_VALUE;
    stack[depth++] = context;
    return SUCCESS;
}

API(cuCtxPopCurrent_v2, CUcontext *context) {
    ENTER(cuCtxPopCurrent_v2, NO_GPU);
    if (!depth) return INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return SUCCESS;
}

API(cuCtxSetCurrent, CUcontext context) {
    ENTER(cuCtxSetCurrent, NO_GPU);
    if (depth) depth--;
    if (context) stack[depth++] = context;
    return SUCCESS;
}

API(cuCtxGetCurrent, CUcontext *context) {
    ENTER(cuCtxGetCurrent, NO_GPU);
    *context = depth ? stack[depth - 1] : NULL;
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

API(cuCtxGetDevice, int *ordinal) {
    ENTER_CONTEXT(cuCtxGetDevice);
    *ordinal = stack[depth - 1]->ordinal;
    return SUCCESS;
}

API(cuMemGetInfo_v2, size_t *free_bytes, size_t *total_bytes) {
    ENTER_CONTEXT(cuMemGetInfo_v2);
    *total_bytes = VALUE(memory_total) - VALUE(memory_reserved);
    *free_bytes = free_memory(gpu);
    return context_error;
}
