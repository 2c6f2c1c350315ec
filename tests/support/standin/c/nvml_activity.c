/* Processes, XID events and GPM samples. */
#include "nvml_device.h"

enum { COMPUTE, GRAPHICS, MPS };
enum { XID_EVENT = 0x8, GPM_SHORTEST_SPAN_US = 100000 };

struct nvmlEventSet_st {
    unsigned gpus;
    long long next;
};

struct nvmlGpmSample_st {
    volatile double *metrics;
    long long taken_us;
};

static unsigned gather(Device device, int list, nvmlProcessInfo_v2_t *found) {
    unsigned count = 0;
    for (int slot = 0; slot < device.gpu->process_count; slot++) {
        Process process = device.gpu->processes[slot];
        if (process.list != list) continue;
        if (device.mig && (process.gpu_instance != device.mig->gpu_instance ||
                           process.compute_instance != device.mig->compute_instance))
            continue;
        found[count++] = (nvmlProcessInfo_v2_t){process.pid, process.memory, process.gpu_instance,
                                                process.compute_instance};
    }
    long long pids[MAX_CONTEXTS];
    int owners = list == COMPUTE && !device.mig ? context_owners(device.position, pids) : 0;
    for (int owner = 0; owner < owners; owner++) {
        unsigned listed = 0;
        while (listed < count && found[listed].pid != pids[owner]) listed++;
        long long bytes = process_memory(device.position, pids[owner]);
        if (listed == count) found[count++] = (nvmlProcessInfo_v2_t){pids[owner], bytes, -1, -1};
    }
    return count;
}

/* With a scripted record size the caller gets records that it will misread, within its buffer. */
static unsigned list_processes(Device device, int list, size_t size, unsigned *count, void *out) {
    nvmlProcessInfo_v2_t found[MAX_PROCESSES + MAX_CONTEXTS];
    if (BOARD_IS_HIDDEN) return NO_PERMISSION;
    unsigned room = *count;
    *count = gather(device, list, found);
    if (*count > room) return INSUFFICIENT_SIZE;
    size_t stride = state->process_record_size ?: size;
    for (unsigned slot = 0; slot < *count && (slot + 1) * stride <= room * size; slot++) {
        char *record = memset((char *)out + slot * stride, 0, stride);
        memcpy(record, &found[slot], stride < sizeof *found ? stride : sizeof *found);
        memset(record + sizeof(unsigned), 0, sizeof(unsigned));
    }
    return SUCCESS;
}

#undef GETTER
#define GETTER(name, record, list)                                     \
    API(name, nvmlDevice_t handle, unsigned *count, record *out) {     \
        ENTER_DEVICE(name, handle);                                    \
        return list_processes(device, list, sizeof *out, count, out); \
    }

GETTER(nvmlDeviceGetComputeRunningProcesses, nvmlProcessInfo_v1_t, COMPUTE)
GETTER(nvmlDeviceGetComputeRunningProcesses_v2, nvmlProcessInfo_v2_t, COMPUTE)
GETTER(nvmlDeviceGetComputeRunningProcesses_v3, nvmlProcessInfo_v2_t, COMPUTE)
GETTER(nvmlDeviceGetGraphicsRunningProcesses, nvmlProcessInfo_v1_t, GRAPHICS)
GETTER(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlProcessInfo_v2_t, GRAPHICS)
GETTER(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlProcessInfo_v2_t, GRAPHICS)
GETTER(nvmlDeviceGetMPSComputeRunningProcesses, nvmlProcessInfo_v1_t, MPS)
GETTER(nvmlDeviceGetMPSComputeRunningProcesses_v2, nvmlProcessInfo_v2_t, MPS)
GETTER(nvmlDeviceGetMPSComputeRunningProcesses_v3, nvmlProcessInfo_v2_t, MPS)

API(nvmlDeviceGetProcessUtilization, nvmlDevice_t handle, nvmlProcessUtilizationSample_t *samples,
    unsigned *count, unsigned long long since_us) {
    ENTER_BOARD(nvmlDeviceGetProcessUtilization, handle);
    if (IN_MIG_MODE) return NOT_SUPPORTED;
    unsigned room = samples ? *count : 0;
    *count = 0;
    for (int slot = 0; slot < device.gpu->process_count; slot++) {
        Process process = device.gpu->processes[slot];
        if (process.sm && (*count)++ < room)
            samples[*count - 1] = (nvmlProcessUtilizationSample_t){process.pid, now_us(), process.sm};
    }
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

API(nvmlEventSetCreate, nvmlEventSet_t *set) {
    ENTER_SESSION(nvmlEventSetCreate);
    *set = calloc(1, sizeof **set);
    (*set)->next = state->xid_count;
    return SUCCESS;
}

API(nvmlEventSetFree, nvmlEventSet_t set) {
    ENTER_SESSION(nvmlEventSetFree);
    free(set);
    return SUCCESS;
}

API(nvmlDeviceRegisterEvents, nvmlDevice_t handle, unsigned long long types, nvmlEventSet_t set) {
    ENTER_BOARD(nvmlDeviceRegisterEvents, handle);
    if (VALUE(events_supported) != 1) return NOT_SUPPORTED;
    if (types & XID_EVENT) set->gpus |= 1u << device.position;
    return SUCCESS;
}

API(nvmlEventSetWait_v2, nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms) {
    ENTER_SESSION(nvmlEventSetWait_v2);
    for (long long deadline = now_us() + timeout_ms * 1000LL;; usleep(10000)) {
        while (set->next < state->xid_count) {
            Xid xid = state->xids[set->next++ % XID_RING];
            if (!(set->gpus & xid.receivers)) continue;
            nvmlDevice_t device = make_handle(xid.gpu, -1);
            *event = (nvmlEventData_t){device, XID_EVENT, xid.code, xid.gpu_instance, -1};
            return SUCCESS;
        }
        if (now_us() >= deadline) return TIMEOUT;
    }
}

API(nvmlGpmQueryDeviceSupport, nvmlDevice_t handle, nvmlGpmSupport_t *support) {
    ENTER_BOARD(nvmlGpmQueryDeviceSupport, handle);
    if (support->version != 1) return VERSION_MISMATCH;
    support->isSupportedDevice = VALUE(gpm_supported) == 1;
    return SUCCESS;
}

API(nvmlGpmSampleAlloc, nvmlGpmSample_t *sample) {
    ENTER_SESSION(nvmlGpmSampleAlloc);
    *sample = calloc(1, sizeof **sample);
    return SUCCESS;
}

API(nvmlGpmSampleFree, nvmlGpmSample_t sample) {
    ENTER_SESSION(nvmlGpmSampleFree);
    free(sample);
    return SUCCESS;
}

API(nvmlGpmSampleGet, nvmlDevice_t handle, nvmlGpmSample_t sample) {
    ENTER_BOARD(nvmlGpmSampleGet, handle);
    if (VALUE(gpm_supported) != 1 || IN_MIG_MODE) return NOT_SUPPORTED;
    *sample = (struct nvmlGpmSample_st){device.gpu->gpm, now_us()};
    return SUCCESS;
}

API(nvmlGpmMigSampleGet, nvmlDevice_t handle, unsigned gpu_instance, nvmlGpmSample_t sample) {
    ENTER_BOARD(nvmlGpmMigSampleGet, handle);
    if (VALUE(gpm_supported) != 1) return NOT_SUPPORTED;
    for (int slot = 0; slot < device.gpu->mig_count; slot++) {
        if (device.gpu->mig[slot].gpu_instance != gpu_instance) continue;
        *sample = (struct nvmlGpmSample_st){device.gpu->mig[slot].gpm, now_us()};
        return SUCCESS;
    }
    return INVALID_ARGUMENT;
}

API(nvmlGpmMetricsGet, nvmlGpmMetricsGet_t *request) {
    ENTER_SESSION(nvmlGpmMetricsGet);
    if (request->version != 1) return VERSION_MISMATCH;
    nvmlGpmSample_t first = request->sample1, second = request->sample2;
    if (!first || !second || !first->metrics || !second->metrics) return INVALID_ARGUMENT;
    if (second->taken_us - first->taken_us <= GPM_SHORTEST_SPAN_US) return INVALID_ARGUMENT;
    for (unsigned slot = 0; slot < request->numMetrics; slot++) {
        nvmlGpmMetric_t *metric = &request->metrics[slot];
        metric->nvmlReturn = metric->metricId < GPM_SLOTS ? SUCCESS : NOT_SUPPORTED;
        if (!metric->nvmlReturn) metric->value = second->metrics[metric->metricId];
    }
    return SUCCESS;
}
