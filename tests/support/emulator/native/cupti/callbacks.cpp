// CUPTI's callback API, as cupti_callbacks.h documents it. Any callback can be enabled, but only
// those of the driver's launches ever fire.
#include <cupti_callbacks.h>
#include <cupti_version.h>

#include "../launch.h"

struct CUpti_Subscriber_st {
    std::atomic<CUpti_CallbackFunc> callback;
    void* user_data;
    std::atomic<bool> enabled[CUPTI_DRIVER_TRACE_CBID_SIZE];
};

// A process has one place for a subscriber.
static CUpti_Subscriber_st subscriber;

API void emulatorCount(const char* name);

static void on_launch(const DriverLaunch& call, const cudaError_t* result) {
    static thread_local uint64_t correlation;
    CUpti_CallbackFunc callback = subscriber.callback;
    if (!callback || !subscriber.enabled[call.callback]) return;
    CUpti_CallbackData data{};
    data.callbackSite = result ? CUPTI_API_EXIT : CUPTI_API_ENTER;
    data.functionName = call.name;
    data.functionReturnValue = (void*)result;
    data.correlationData = &correlation;
    cuCtxGetCurrent(&data.context);
    emulatorCount("cupti_callbacks");
    callback(subscriber.user_data, CUPTI_CB_DOMAIN_DRIVER_API, call.callback, &data);
}

static bool is_subscribed(CUpti_SubscriberHandle handle) {
    return handle == &subscriber && subscriber.callback;
}

API CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                               void* user_data) {
    if (!handle) return CUPTI_ERROR_INVALID_PARAMETER;
    CUpti_CallbackFunc nobody = nullptr;
    if (!subscriber.callback.compare_exchange_strong(nobody, callback)) {
        emulatorCount("cupti_refusals");
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    }
    subscriber.user_data = user_data;
    *handle = &subscriber;
    emulatorCount("cupti_subscriptions");
    emulatorObserveLaunches(on_launch);
    return CUPTI_SUCCESS;
}

API CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle,
                                  CUpti_CallbackDomain domain) {
    if (!is_subscribed(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API)
        for (auto& enabled : subscriber.enabled) enabled = enable;
    return CUPTI_SUCCESS;
}

API CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                    CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    if (!is_subscribed(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API) return CUPTI_SUCCESS;
    if (id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    subscriber.enabled[id] = enable;
    return CUPTI_SUCCESS;
}

API CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    if (!is_subscribed(handle)) return CUPTI_ERROR_INVALID_PARAMETER;
    cuptiEnableDomain(false, handle, CUPTI_CB_DOMAIN_DRIVER_API);
    subscriber.callback = nullptr;
    return CUPTI_SUCCESS;
}

API CUptiResult cuptiGetVersion(uint32_t* version) {
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

API CUptiResult cuptiGetResultString(CUptiResult, const char** text) {
    *text = "an error in the emulated CUPTI";
    return CUPTI_SUCCESS;
}
