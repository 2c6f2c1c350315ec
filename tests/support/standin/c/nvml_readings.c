/* Memory, sensors, clocks, links and field values. */
#include "nvml_device.h"

enum { TYPE_UINT = 1, TYPE_ULONGLONG = 3 };
enum { FIELD_NVLINK_STATE = 165 };
enum { LINK_INACTIVE, LINK_ACTIVE, LINK_ASLEEP };
/* The ids of the counters for links 0 and 6, and of the first throttle time before driver 580.82. */
enum { FIELD_LINK_0 = 32, FIELD_LINK_6 = 96, FIELD_FORMER_SW_THERMAL = 251 };

static int driver_before(int major, int minor) {
    int has_major = 0, has_minor = 0;
    sscanf((char *)state->driver_version, "%d.%d", &has_major, &has_minor);
    return has_major < major || (has_major == major && has_minor < minor);
}

GETTER(nvmlDeviceGetPowerUsage, unsigned, power_mw)
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned, power_limit_mw)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, enforced_power_limit_mw)
GETTER(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, energy_mj)
GETTER(nvmlDeviceGetFanSpeed, unsigned, fan_speed)
GETTER(nvmlDeviceGetPerformanceState, unsigned, performance_state)
GETTER(nvmlDeviceGetComputeMode, unsigned, compute_mode)
GETTER(nvmlDeviceGetPersistenceMode, unsigned, persistence_mode)
GETTER(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, clock_events)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, clock_events)
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, pcie_generation)
GETTER(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, pcie_max_generation)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, pcie_width)
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, pcie_max_width)
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, pcie_replays)

static unsigned read_memory(Device device, nvmlMemory_v2_t *memory) {
    if (device.mig) {
        memory->total = device.mig->memory_total;
        memory->reserved = 0;
        memory->used = device.mig->memory_used;
        memory->free = memory->total - memory->used;
        return SUCCESS;
    }
    if (BOARD_IS_HIDDEN) return NO_PERMISSION;
    FETCH(memory->total, V_memory_total);
    long long contexts = context_memory(device.position);
    memory->reserved = VALUE(memory_reserved);
    memory->used = VALUE(memory_used) + contexts;
    memory->free = VALUE(memory_free) - contexts;
    return SUCCESS;
}

API(nvmlDeviceGetMemoryInfo_v2, nvmlDevice_t handle, nvmlMemory_v2_t *memory) {
    ENTER_DEVICE(nvmlDeviceGetMemoryInfo_v2, handle);
    if (memory->version != STRUCT_VERSION(nvmlMemory_v2_t, 2)) return VERSION_MISMATCH;
    return read_memory(device, memory);
}

API(nvmlDeviceGetMemoryInfo, nvmlDevice_t handle, nvmlMemory_t *memory) {
    ENTER_DEVICE(nvmlDeviceGetMemoryInfo, handle);
    nvmlMemory_v2_t full;
    TRY(read_memory(device, &full));
    *memory = (nvmlMemory_t){full.total, full.free, full.used + full.reserved};
    return SUCCESS;
}

API(nvmlDeviceGetBAR1MemoryInfo, nvmlDevice_t handle, nvmlBAR1Memory_t *memory) {
    ENTER_BOARD(nvmlDeviceGetBAR1MemoryInfo, handle);
    FETCH(memory->bar1Total, V_bar1_total);
    FETCH(memory->bar1Used, V_bar1_used);
    memory->bar1Free = memory->bar1Total - memory->bar1Used;
    return SUCCESS;
}

API(nvmlDeviceGetUtilizationRates, nvmlDevice_t handle, nvmlUtilization_t *rates) {
    ENTER_BOARD(nvmlDeviceGetUtilizationRates, handle);
    if (IN_MIG_MODE) return NOT_SUPPORTED;
    FETCH(rates->gpu, V_utilization);
    FETCH(rates->memory, V_memory_utilization);
    return SUCCESS;
}

static unsigned read_codec(Device device, int slot, unsigned *percent, unsigned *period_us) {
    if (IN_MIG_MODE) return NOT_SUPPORTED;
    FETCH(*percent, slot);
    *period_us = 200000;
    return SUCCESS;
}

API(nvmlDeviceGetEncoderUtilization, nvmlDevice_t handle, unsigned *percent, unsigned *period) {
    ENTER_BOARD(nvmlDeviceGetEncoderUtilization, handle);
    return read_codec(device, V_encoder_utilization, percent, period);
}

API(nvmlDeviceGetDecoderUtilization, nvmlDevice_t handle, unsigned *percent, unsigned *period) {
    ENTER_BOARD(nvmlDeviceGetDecoderUtilization, handle);
    return read_codec(device, V_decoder_utilization, percent, period);
}

API(nvmlDeviceGetTemperature, nvmlDevice_t handle, unsigned sensor, unsigned *celsius) {
    ENTER_BOARD(nvmlDeviceGetTemperature, handle);
    FETCH(*celsius, V_temperature);
    return SUCCESS;
}

API(nvmlDeviceGetTemperatureV, nvmlDevice_t handle, nvmlTemperature_v1_t *reading) {
    ENTER_BOARD(nvmlDeviceGetTemperatureV, handle);
    if (reading->version != STRUCT_VERSION(nvmlTemperature_v1_t, 1)) return VERSION_MISMATCH;
    FETCH(reading->temperature, V_temperature);
    return SUCCESS;
}

API(nvmlDeviceGetMarginTemperature, nvmlDevice_t handle, nvmlMarginTemperature_v1_t *reading) {
    ENTER_BOARD(nvmlDeviceGetMarginTemperature, handle);
    if (reading->version != STRUCT_VERSION(nvmlMarginTemperature_v1_t, 1)) return VERSION_MISMATCH;
    FETCH(reading->marginTemperature, V_temperature_margin);
    return SUCCESS;
}

API(nvmlDeviceGetTemperatureThreshold, nvmlDevice_t handle, unsigned kind, unsigned *celsius) {
    ENTER_BOARD(nvmlDeviceGetTemperatureThreshold, handle);
    if (kind > 3) return NOT_SUPPORTED;
    FETCH(*celsius, V_shutdown_temperature + kind); /* The four lie in NVML's order. */
    return SUCCESS;
}

/* The four clocks lie in the state in NVML's order: graphics, SM, memory, video. */
API(nvmlDeviceGetClockInfo, nvmlDevice_t handle, unsigned clock, unsigned *mhz) {
    ENTER_BOARD(nvmlDeviceGetClockInfo, handle);
    if (clock > 3) return INVALID_ARGUMENT;
    FETCH(*mhz, V_graphics_clock_mhz + clock);
    return SUCCESS;
}

API(nvmlDeviceGetMaxClockInfo, nvmlDevice_t handle, unsigned clock, unsigned *mhz) {
    ENTER_BOARD(nvmlDeviceGetMaxClockInfo, handle);
    if (clock > 3) return INVALID_ARGUMENT;
    FETCH(*mhz, V_max_graphics_clock_mhz + clock);
    return SUCCESS;
}

API(nvmlDeviceGetEccMode, nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    ENTER_BOARD(nvmlDeviceGetEccMode, handle);
    FETCH(*current, V_ecc_mode);
    *pending = *current;
    return SUCCESS;
}

API(nvmlDeviceGetTotalEccErrors, nvmlDevice_t handle, unsigned uncorrected, unsigned lifetime,
    unsigned long long *count) {
    ENTER_BOARD(nvmlDeviceGetTotalEccErrors, handle);
    if (uncorrected > 1 || lifetime > 1) return INVALID_ARGUMENT;
    FETCH(*count, V_ecc_corrected + uncorrected + 2 * lifetime);
    return SUCCESS;
}

API(nvmlDeviceGetSramEccErrorStatus, nvmlDevice_t handle, nvmlEccSramErrorStatus_v1_t *status) {
    ENTER_BOARD(nvmlDeviceGetSramEccErrorStatus, handle);
    if (status->version != STRUCT_VERSION(nvmlEccSramErrorStatus_v1_t, 1)) return VERSION_MISMATCH;
    FETCH(status->bThresholdExceeded, V_sram_threshold_exceeded);
    return SUCCESS;
}

API(nvmlDeviceGetRepairStatus, nvmlDevice_t handle, nvmlRepairStatus_v1_t *status) {
    ENTER_BOARD(nvmlDeviceGetRepairStatus, handle);
    if (status->version != STRUCT_VERSION(nvmlRepairStatus_v1_t, 1)) return VERSION_MISMATCH;
    FETCH(status->bChannelRepairPending, V_channel_repair_pending);
    FETCH(status->bTpcRepairPending, V_tpc_repair_pending);
    return SUCCESS;
}

/* In pynvml and DCGM a version comes before the flag, which nvml.h does not have. */
API(nvmlDeviceGetUnrepairableMemoryFlag_v1, nvmlDevice_t handle,
    nvmlUnrepairableMemoryStatus_v1_t *status) {
    ENTER_BOARD(nvmlDeviceGetUnrepairableMemoryFlag_v1, handle);
    if (VALUE(unrepairable_has_version) == 1 && status++->bUnrepairableMemory != 0x1000008)
        return VERSION_MISMATCH;
    FETCH(status->bUnrepairableMemory, V_memory_unrepairable);
    return SUCCESS;
}

/* The real call measures for 20 ms. Script a delay to get that. */
API(nvmlDeviceGetPcieThroughput, nvmlDevice_t handle, unsigned receiving, unsigned *kbps) {
    ENTER_BOARD(nvmlDeviceGetPcieThroughput, handle);
    FETCH(*kbps, receiving ? V_pcie_rx_kbps : V_pcie_tx_kbps);
    return SUCCESS;
}

static unsigned read_link_state(Device device, unsigned link, unsigned *active) {
    if (IN_MIG_MODE || (long long)link >= VALUE(nvlinks)) return NOT_SUPPORTED;
    if (VALUE(nvlinks_unwired_mask) >> link & 1) return NOT_SUPPORTED;
    *active = !(VALUE(nvlinks_down_mask) >> link & 1);
    return SUCCESS;
}

API(nvmlDeviceGetNvLinkState, nvmlDevice_t handle, unsigned link, unsigned *active) {
    ENTER_BOARD(nvmlDeviceGetNvLinkState, handle);
    return read_link_state(device, link, active);
}

API(nvmlDeviceGetGpuFabricInfo, nvmlDevice_t handle, nvmlGpuFabricInfo_t *fabric) {
    ENTER_BOARD(nvmlDeviceGetGpuFabricInfo, handle);
    FETCH(fabric->state, V_fabric_state);
    FETCH(fabric->status, V_fabric_status);
    return SUCCESS;
}

API(nvmlDeviceGetGpuFabricInfoV, nvmlDevice_t handle, nvmlGpuFabricInfo_v3_t *fabric) {
    ENTER_BOARD(nvmlDeviceGetGpuFabricInfoV, handle);
    int v3 = fabric->version == STRUCT_VERSION(nvmlGpuFabricInfo_v3_t, 3) && !driver_before(580, 0);
    if (!v3 && fabric->version != STRUCT_VERSION(nvmlGpuFabricInfo_v2_t, 2)) return VERSION_MISMATCH;
    FETCH(fabric->state, V_fabric_state);
    FETCH(fabric->status, V_fabric_status);
    FETCH(fabric->healthMask, V_fabric_health_mask);
    if (v3) FETCH(fabric->healthSummary, V_fabric_health_summary);
    return SUCCESS;
}

API(nvmlDeviceGetGridLicensableFeatures_v4, nvmlDevice_t handle,
    nvmlGridLicensableFeatures_t *features) {
    ENTER_BOARD(nvmlDeviceGetGridLicensableFeatures_v4, handle);
    int applies = VALUE(vgpu_licensed) != UNSUPPORTED;
    features->isGridLicenseSupported = features->licensableFeaturesCount = applies;
    features->gridLicensableFeatures[0].featureCode = applies;
    features->gridLicensableFeatures[0].featureState = VALUE(vgpu_licensed) == 1;
    return SUCCESS;
}

static unsigned read_link_field(Device device, unsigned link, unsigned *out) {
    TRY(read_link_state(device, link, out));
    if (*out == LINK_ACTIVE && VALUE(nvlinks_asleep_mask) >> link & 1) *out = LINK_ASLEEP;
    return SUCCESS;
}

/* Up to Ampere, links 0 to 5 have ids just before each of four totals, and links 6 to 11 later. */
static unsigned read_numbered_link(Device device, unsigned id, unsigned long long *count) {
    unsigned later = id >= FIELD_LINK_6, place = id - (later ? FIELD_LINK_6 : FIELD_LINK_0), unused;
    unsigned run = later ? 6 : 7, link = place % run + 6 * later;
    unsigned total = V_nvlink_crc_flit_errors + place / run * 7;
    FETCH(*count, total);
    TRY(read_link_state(device, link, &unused));
    *count = device.gpu->link_counts[link][total];
    return SUCCESS;
}

/* Returns the present id of what this driver keeps under `id`. 0 stands for another quantity. */
static unsigned present_id(unsigned id) {
    if (!driver_before(580, 82)) return id;
    if (id >= V_sw_thermal_ns) return 0;
    int moved = id >= FIELD_FORMER_SW_THERMAL && id < FIELD_FORMER_SW_THERMAL + 3;
    return !moved ? id : driver_before(575, 0) ? 0 : id - FIELD_FORMER_SW_THERMAL + V_sw_thermal_ns;
}

static unsigned read_field(Device device, nvmlFieldValue_t *field) {
    unsigned id = present_id(field->fieldId), unused;
    field->valueType = TYPE_UINT;
    /* Rubbish beyond the named union member shows up a caller that reads the wrong one. */
    field->value.ullVal = 0xdeadbeefULL << 32;
    if (!id) return SUCCESS;
    if (id == FIELD_NVLINK_STATE) return read_link_field(device, field->scopeId, &field->value.uiVal);
    if (id >= FIELD_SLOTS) return INVALID_ARGUMENT;
    int remapping = id >= V_remapped_rows_corrected && id <= V_row_remap_failed;
    int link_errors = id >= FIELD_LINK_0 && id <= V_nvlink_recovery_errors;
    int link_total = link_errors && (id - FIELD_LINK_0) % 7 == 6;
    if ((remapping || link_errors) && IN_MIG_MODE) return NOT_SUPPORTED;
    if (id == V_memory_temperature) field->valueType = VALUE(memory_temperature_type);
    if (remapping || id == V_memory_temperature || id == V_nvlinks) {
        FETCH(field->value.uiVal, id);
        return SUCCESS;
    }
    field->valueType = TYPE_ULONGLONG;
    if ((link_errors && !link_total) || (id >= FIELD_LINK_6 && id < FIELD_LINK_6 + 24))
        return read_numbered_link(device, id, &field->value.ullVal);
    FETCH(field->value.ullVal, id);
    for (int link = 0; link_total && link < MAX_LINKS; link++)
        field->value.ullVal += device.gpu->link_counts[link][id];
    if (id >= V_nvlink_tx_kib && id <= V_nvlink_raw_rx_kib) {
        TRY(read_link_state(device, field->scopeId == UINT_MAX ? 0 : field->scopeId, &unused));
        if (field->scopeId != UINT_MAX) field->value.ullVal /= VALUE(nvlinks);
    }
    /* These are scripted for one link, and every link has as many. */
    if (id >= V_nvlink_link_replays && id <= V_nvlink_symbol_errors)
        TRY(read_link_state(device, field->scopeId, &unused));
    if (field->scopeId < MAX_LINKS && !link_total)
        field->value.ullVal += device.gpu->link_counts[field->scopeId][id];
    return SUCCESS;
}

API(nvmlDeviceGetFieldValues, nvmlDevice_t handle, int count, nvmlFieldValue_t *fields) {
    ENTER_BOARD(nvmlDeviceGetFieldValues, handle);
    long long now = now_us();
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        field->timestamp = now;
        field->nvmlReturn = read_field(device, field);
    }
    return SUCCESS;
}
