// The rest of CUPTI that torch links to. The activity API accepts everything and records nothing,
// so torch.profiler runs but sees no kernel.
#include <cupti_result.h>

#define ACCEPTED(name) \
    extern "C" CUptiResult name() { return CUPTI_SUCCESS; }
#define REFUSED(name) \
    extern "C" CUptiResult name() { return CUPTI_ERROR_NOT_SUPPORTED; }

ACCEPTED(cuptiActivityDisable)
ACCEPTED(cuptiActivityEnable)
ACCEPTED(cuptiActivityEnableCudaEventDeviceTimestamps)
ACCEPTED(cuptiActivityEnableDriverApi)
ACCEPTED(cuptiActivityEnableRuntimeApi)
ACCEPTED(cuptiActivityFlushAll)
ACCEPTED(cuptiActivityPopExternalCorrelationId)
ACCEPTED(cuptiActivityPushExternalCorrelationId)
ACCEPTED(cuptiActivityRegisterCallbacks)
ACCEPTED(cuptiActivityRegisterTimestampCallback)
ACCEPTED(cuptiActivitySetAttribute)
ACCEPTED(cuptiFinalize)
REFUSED(cuptiActivityGetNextRecord)
REFUSED(cuptiActivityGetNumDroppedRecords)
REFUSED(cuptiEventGetAttribute)
REFUSED(cuptiEventGetIdFromName)
REFUSED(cuptiEventGroupGetAttribute)
REFUSED(cuptiEventGroupReadEvent)
REFUSED(cuptiEventGroupSetAttribute)
REFUSED(cuptiEventGroupSetDisable)
REFUSED(cuptiEventGroupSetEnable)
REFUSED(cuptiEventGroupSetsCreate)
REFUSED(cuptiEventGroupSetsDestroy)
REFUSED(cuptiGetCallbackName)
REFUSED(cuptiGetDeviceId)
REFUSED(cuptiMetricEnumEvents)
REFUSED(cuptiMetricGetAttribute)
REFUSED(cuptiMetricGetIdFromName)
REFUSED(cuptiMetricGetNumEvents)
REFUSED(cuptiMetricGetValue)
REFUSED(cuptiSetEventCollectionMode)
