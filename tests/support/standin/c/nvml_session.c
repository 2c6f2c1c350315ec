/* Initialisation, enumeration and identity, of whole GPUs and of MIG devices. */
#include "nvml_device.h"

int sessions;
static unsigned logged_handles;

/* A MIG handle carries the partitioning that it came from, and goes stale with it. */
nvmlDevice_t make_handle(int position, int mig_slot) {
    uintptr_t generation = mig_slot < 0 ? 0 : state->gpus[position].mig_generation;
    return (nvmlDevice_t)(generation << 16 | (mig_slot + 1) << 8 | (position + 1));
}

unsigned enter_device(int call, const char *name, nvmlDevice_t handle, Device *device) {
    uintptr_t bits = (uintptr_t)handle;
    int position = (bits & 0xff) - 1, mig_slot = (bits >> 8 & 0xff) - 1;
    if (position < 0 || position >= state->gpu_count) return INVALID_ARGUMENT;
    TRY(enter(call, position, name));
    if (!sessions) return UNINITIALIZED;
    volatile Gpu *gpu = &state->gpus[position];
    if (gpu->removed) return GPU_IS_LOST;
    if (mig_slot >= 0 && bits >> 16 != gpu->mig_generation) return INVALID_ARGUMENT;
    *device = (Device){position, gpu, mig_slot < 0 ? NULL : &gpu->mig[mig_slot]};
    return SUCCESS;
}

static unsigned copy_text(char *out, unsigned size, volatile char *text) {
    if (!text[0]) return NOT_SUPPORTED;
    return snprintf(out, size, "%s", (char *)text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

static int present_before(int position) {
    int count = 0;
    while (position--) count += !state->gpus[position].removed;
    return count;
}

static unsigned open_session(void) {
    __atomic_fetch_add(&sessions, 1, __ATOMIC_SEQ_CST);
    log_event("init", NO_GPU, "");
    return SUCCESS;
}

static unsigned hand_out(int position, int mig_slot, nvmlDevice_t *handle) {
    if (!(__atomic_fetch_or(&logged_handles, 1u << position, __ATOMIC_SEQ_CST) >> position & 1))
        log_event("handle", position, "");
    *handle = make_handle(position, mig_slot);
    return SUCCESS;
}

API(nvmlInitWithFlags, unsigned flags) {
    ENTER(nvmlInitWithFlags, NO_GPU);
    return open_session();
}

API(nvmlInit_v2, void) {
    ENTER(nvmlInit_v2, NO_GPU);
    return open_session();
}

API(nvmlShutdown, void) {
    unsigned fault = enter(CALL_nvmlShutdown, NO_GPU, "nvmlShutdown");
    if (!sessions) return UNINITIALIZED;
    if (!__atomic_sub_fetch(&sessions, 1, __ATOMIC_SEQ_CST)) logged_handles = 0;
    log_event("shutdown", NO_GPU, "");
    return fault;
}

/* The one call that returns no code. */
const char *nvmlErrorString(unsigned code) { return "Stand-in error"; }

API(nvmlSystemGetDriverVersion, char *out, unsigned size) {
    ENTER_SESSION(nvmlSystemGetDriverVersion);
    return copy_text(out, size, state->driver_version);
}

API(nvmlSystemGetNVMLVersion, char *out, unsigned size) {
    ENTER_SESSION(nvmlSystemGetNVMLVersion);
    snprintf(out, size, "%lld.%s", state->cuda_version / 1000, (char *)state->driver_version);
    return SUCCESS;
}

API(nvmlSystemGetCudaDriverVersion, int *version) {
    ENTER_SESSION(nvmlSystemGetCudaDriverVersion);
    *version = state->cuda_version;
    return SUCCESS;
}

API(nvmlSystemGetCudaDriverVersion_v2, int *version) {
    ENTER_SESSION(nvmlSystemGetCudaDriverVersion_v2);
    *version = state->cuda_version;
    return SUCCESS;
}

API(nvmlDeviceGetCount_v2, unsigned *count) {
    ENTER_SESSION(nvmlDeviceGetCount_v2);
    *count = present_before(state->gpu_count);
    return SUCCESS;
}

API(nvmlDeviceGetHandleByIndex_v2, unsigned index, nvmlDevice_t *handle) {
    for (int position = 0; position < state->gpu_count; position++) {
        if (state->gpus[position].removed || index--) continue;
        ENTER_DEVICE(nvmlDeviceGetHandleByIndex_v2, make_handle(position, -1));
        return hand_out(position, -1, handle);
    }
    return sessions ? INVALID_ARGUMENT : UNINITIALIZED;
}

API(nvmlDeviceGetHandleByUUID, const char *uuid, nvmlDevice_t *handle) {
    for (int position = 0; position < state->gpu_count; position++) {
        volatile Gpu *gpu = &state->gpus[position];
        for (int slot = -1; slot < gpu->mig_count && !gpu->removed; slot++) {
            if (strcmp(uuid, (char *)(slot < 0 ? gpu->uuid : gpu->mig[slot].uuid))) continue;
            ENTER_DEVICE(nvmlDeviceGetHandleByUUID, make_handle(position, slot));
            return hand_out(position, slot, handle);
        }
    }
    return sessions ? NOT_FOUND : UNINITIALIZED;
}

API(nvmlDeviceGetHandleByPciBusId_v2, const char *bus_id, nvmlDevice_t *handle) {
    unsigned domain, bus, slot;
    char wanted[32];
    if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) != 3) return INVALID_ARGUMENT;
    snprintf(wanted, sizeof wanted, "%08X:%02X:%02X.0", domain, bus, slot);
    for (int position = 0; position < state->gpu_count; position++) {
        volatile Gpu *gpu = &state->gpus[position];
        if (gpu->removed || strcmp(wanted, (char *)gpu->pci_bus_id)) continue;
        ENTER_DEVICE(nvmlDeviceGetHandleByPciBusId_v2, make_handle(position, -1));
        return hand_out(position, -1, handle);
    }
    return sessions ? NOT_FOUND : UNINITIALIZED;
}

/* torch insists on finding these two. The stand-in does not know where a link leads. */
API(nvmlDeviceGetNvLinkRemoteDeviceType, nvmlDevice_t handle, unsigned link, unsigned *type) {
    ENTER_BOARD(nvmlDeviceGetNvLinkRemoteDeviceType, handle);
    return NOT_SUPPORTED;
}

API(nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlDevice_t handle, unsigned link, nvmlPciInfo_t *pci) {
    ENTER_BOARD(nvmlDeviceGetNvLinkRemotePciInfo_v2, handle);
    return NOT_SUPPORTED;
}

API(nvmlDeviceGetIndex, nvmlDevice_t handle, unsigned *index) {
    ENTER_DEVICE(nvmlDeviceGetIndex, handle);
    *index = device.mig ? device.mig - device.gpu->mig : present_before(device.position);
    return SUCCESS;
}

API(nvmlDeviceGetUUID, nvmlDevice_t handle, char *out, unsigned size) {
    ENTER_DEVICE(nvmlDeviceGetUUID, handle);
    return copy_text(out, size, device.mig ? device.mig->uuid : device.gpu->uuid);
}

API(nvmlDeviceGetName, nvmlDevice_t handle, char *out, unsigned size) {
    ENTER_DEVICE(nvmlDeviceGetName, handle);
    return copy_text(out, size, device.mig ? device.mig->name : device.gpu->name);
}

API(nvmlDeviceGetSerial, nvmlDevice_t handle, char *out, unsigned size) {
    ENTER_BOARD(nvmlDeviceGetSerial, handle);
    return copy_text(out, size, device.gpu->serial);
}

API(nvmlDeviceGetVbiosVersion, nvmlDevice_t handle, char *out, unsigned size) {
    ENTER_BOARD(nvmlDeviceGetVbiosVersion, handle);
    return copy_text(out, size, device.gpu->vbios);
}

API(nvmlDeviceGetPciInfo_v3, nvmlDevice_t handle, nvmlPciInfo_t *pci) {
    ENTER_BOARD(nvmlDeviceGetPciInfo_v3, handle);
    *pci = (nvmlPciInfo_t){.pciDeviceId = 0x10de};
    TRY(copy_text(pci->busId, sizeof pci->busId, device.gpu->pci_bus_id));
    sscanf(pci->busId, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    return copy_text(pci->busIdLegacy, sizeof pci->busIdLegacy, device.gpu->pci_bus_id + 4);
}

API(nvmlDeviceGetCudaComputeCapability, nvmlDevice_t handle, int *major, int *minor) {
    ENTER_DEVICE(nvmlDeviceGetCudaComputeCapability, handle);
    FETCH(*major, V_compute_major);
    FETCH(*minor, V_compute_minor);
    return SUCCESS;
}

GETTER(nvmlDeviceGetMinorNumber, unsigned, minor)
GETTER(nvmlDeviceGetBrand, unsigned, brand)

API(nvmlDeviceGetMigMode, nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    ENTER_BOARD(nvmlDeviceGetMigMode, handle);
    FETCH(*current, V_mig_mode);
    *pending = *current;
    return SUCCESS;
}

API(nvmlDeviceGetMaxMigDeviceCount, nvmlDevice_t handle, unsigned *count) {
    ENTER_BOARD(nvmlDeviceGetMaxMigDeviceCount, handle);
    *count = VALUE(mig_mode) == UNSUPPORTED ? 0 : MAX_MIG_DEVICES;
    return SUCCESS;
}

API(nvmlDeviceGetMigDeviceHandleByIndex, nvmlDevice_t handle, unsigned slot, nvmlDevice_t *out) {
    ENTER_BOARD(nvmlDeviceGetMigDeviceHandleByIndex, handle);
    if (slot >= device.gpu->mig_count) return NOT_FOUND;
    return hand_out(device.position, slot, out);
}

API(nvmlDeviceIsMigDeviceHandle, nvmlDevice_t handle, unsigned *is_mig) {
    ENTER_DEVICE(nvmlDeviceIsMigDeviceHandle, handle);
    *is_mig = device.mig != NULL;
    return SUCCESS;
}

API(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, nvmlDevice_t handle, nvmlDevice_t *parent) {
    ENTER_DEVICE(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle);
    return device.mig ? hand_out(device.position, -1, parent) : INVALID_ARGUMENT;
}

API(nvmlDeviceGetGpuInstanceId, nvmlDevice_t handle, unsigned *id) {
    ENTER_DEVICE(nvmlDeviceGetGpuInstanceId, handle);
    if (!device.mig) return NOT_SUPPORTED;
    *id = device.mig->gpu_instance;
    return SUCCESS;
}

API(nvmlDeviceGetComputeInstanceId, nvmlDevice_t handle, unsigned *id) {
    ENTER_DEVICE(nvmlDeviceGetComputeInstanceId, handle);
    if (!device.mig) return NOT_SUPPORTED;
    *id = device.mig->compute_instance;
    return SUCCESS;
}

API(nvmlDeviceGetAttributes_v2, nvmlDevice_t handle, nvmlDeviceAttributes_t *attributes) {
    ENTER_DEVICE(nvmlDeviceGetAttributes_v2, handle);
    if (!device.mig) return NOT_SUPPORTED;
    *attributes = (nvmlDeviceAttributes_t){
        .multiprocessorCount = 16 * device.mig->compute_slices,
        .gpuInstanceSliceCount = device.mig->slices,
        .computeInstanceSliceCount = device.mig->compute_slices,
        .memorySizeMB = device.mig->memory_total >> 20,
    };
    return SUCCESS;
}
