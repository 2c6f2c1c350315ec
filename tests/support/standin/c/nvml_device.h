/* Device handles, and the checks that open every NVML call. */
#pragma once
#include "state.h"

#include "nvml_types.h"

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    VERSION_MISMATCH = 25,
};

#define STRUCT_VERSION(type, number) (sizeof(type) | (number) << 24)

typedef struct {
    int position;
    volatile Gpu *gpu;
    volatile MigDevice *mig; /* NULL for a whole GPU */
} Device;

extern int sessions;

nvmlDevice_t make_handle(int position, int mig_slot);
unsigned enter_device(int call, const char *name, nvmlDevice_t handle, Device *device);

#define ENTER_SESSION(name) \
    ENTER(name, NO_GPU);    \
    if (!sessions) return UNINITIALIZED

/* Both declare `device`. The second refuses a MIG handle, as board-wide calls do. */
#define ENTER_DEVICE(name, handle) \
    Device device;                 \
    TRY(enter_device(CALL_##name, #name, handle, &device))
#define ENTER_BOARD(name, handle) \
    ENTER_DEVICE(name, handle);   \
    if (device.mig) return NOT_SUPPORTED

#define VALUE(name) (device.gpu->values[V_##name])
#define IN_MIG_MODE (VALUE(mig_mode) == 1)
/* Under MIG, the memory and the processes of the whole board are for the privileged. */
#define BOARD_IS_HIDDEN (!device.mig && IN_MIG_MODE && VALUE(mig_unprivileged) == 1)

/* Stores a scripted value, or returns NOT_SUPPORTED where the board has none. */
#define FETCH(target, slot)                              \
    do {                                                 \
        long long value_ = device.gpu->values[slot];     \
        if (value_ == UNSUPPORTED) return NOT_SUPPORTED; \
        (target) = value_;                               \
    } while (0)

#define GETTER(name, type, value)               \
    API(name, nvmlDevice_t handle, type *out) { \
        ENTER_BOARD(name, handle);              \
        FETCH(*out, V_##value);                 \
        return SUCCESS;                         \
    }
