// Events, and the waits of one stream for another.
#include <algorithm>
#include <unordered_map>

#include "streams.h"

struct Event {
    unsigned flags;
    int device;
    // The remaining fields describe the last record.
    cudaStream_t stream = nullptr;
    std::shared_ptr<Marker> marker;
    unsigned long long capture_id = 0;
    Dependencies dependencies;
};

static auto& events = immortal<std::unordered_map<cudaEvent_t, Event>>();

// Handles are never reused. The use of a destroyed event, which may crash a real job, is logged.
static cudaError_t find_event(cudaEvent_t handle, Event*& event) {
    auto found = events.find(handle);
    if (found == events.end()) {
        log_record({.kind = "misuse", .name = "unknown_event"});
        return cudaErrorInvalidResourceHandle;
    }
    event = &found->second;
    return cudaSuccess;
}

cudaError_t push_marker(Lock& lock, Stream& stream, std::shared_ptr<Marker>& marker) {
    marker = std::make_shared<Marker>();
    return push(lock, stream, [marker](Time start) {
        Lock lock(stream_lock);
        marker->reached_at = start;
        marker->reached.notify_all();
        return start;
    });
}

cudaError_t push_wait(Lock& lock, Stream& stream, std::shared_ptr<Marker> marker, Record* record) {
    return push(lock, stream, [marker, record](Time start) {
        if (record) set_times(record, start, 0);
        Lock lock(stream_lock);
        marker->reached.wait(lock, [&] { return marker->reached_at; });
        Time end = std::max(start, marker->reached_at);
        if (record) set_times(record, start, end);
        return end;
    });
}

static cudaError_t record_event(cudaEvent_t handle, cudaStream_t stream_handle) {
    Lock lock(stream_lock);
    Event* event;
    TRY(find_event(handle, event));
    Stream& stream = find_stream(stream_handle);
    if (stream.device != event->device) return cudaErrorInvalidResourceHandle;
    event->stream = stream.handle;
    event->capture_id = stream.capture ? stream.capture->id : 0;
    event->dependencies = stream.dependencies;
    if (!stream.capture) return push_marker(lock, stream, event->marker);
    return stream.capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

// A stream that waits for a captured event becomes part of that capture.
static cudaError_t join_capture(Stream& stream, const Event& event) {
    Capture* capture = find_capture(event.capture_id);
    if (!capture) return cudaErrorInvalidValue;
    if (stream.capture && stream.capture != capture)
        return invalidate(capture, "stream_wait", cudaErrorStreamCaptureMerge);
    stream.capture = capture;
    capture->members.insert(&stream);
    for (auto [other, node] : event.dependencies)
        stream.dependencies[other] = std::max(stream.dependencies[other], node);
    log_record(
        {.kind = "wait", .name = "captured", .stream = stream.handle, .source = event.stream});
    return cudaSuccess;
}

static cudaError_t wait_for_event(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
    Lock lock(stream_lock);
    Event* event;
    TRY(find_event(handle, event));
    Stream& stream = find_stream(stream_handle);
    if (event->capture_id) return join_capture(stream, *event);
    if (!event->marker) return cudaSuccess;
    if (stream.capture && !(flags & cudaEventWaitExternal))
        return invalidate(stream.capture, "stream_wait", cudaErrorStreamCaptureIsolation);
    Record wait{.kind = "wait", .name = "event", .stream = stream.handle, .source = event->stream};
    return push_wait(lock, stream, event->marker, log_record(wait));
}

// The host may not ask about an event whose last record was captured.
static cudaError_t check_observable(const Event& event, const char* call) {
    if (!event.capture_id) return check_unsafe_call(call);
    return invalidate(find_capture(event.capture_id), call, cudaErrorCapturedEvent);
}

cudaError_t query_event(cudaEvent_t handle) {
    Lock lock(stream_lock);
    Event* event;
    TRY(find_event(handle, event));
    TRY(check_observable(*event, "event_query"));
    return !event->marker || event->marker->reached_at ? cudaSuccess : cudaErrorNotReady;
}

static cudaError_t synchronize_event(cudaEvent_t handle) {
    Lock lock(stream_lock);
    Event* event;
    TRY(find_event(handle, event));
    TRY(check_observable(*event, "event_synchronize"));
    HostSync sync("event", event->stream);
    if (auto marker = event->marker) marker->reached.wait(lock, [&] { return marker->reached_at; });
    return cudaSuccess;
}

cudaError_t elapsed_time(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
    Lock lock(stream_lock);
    Event *first, *second;
    TRY(find_event(from, first));
    TRY(find_event(to, second));
    if (first->capture_id || second->capture_id) return cudaErrorCapturedEvent;
    bool timed = !((first->flags | second->flags) & cudaEventDisableTiming);
    if (!timed || !first->marker || !second->marker || first->device != second->device)
        return cudaErrorInvalidResourceHandle;
    if (!first->marker->reached_at || !second->marker->reached_at) return cudaErrorNotReady;
    *milliseconds = (second->marker->reached_at - first->marker->reached_at) / 1e6;
    return cudaSuccess;
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
    return runtime_call(__func__, [&] {
        static uintptr_t last_handle;
        Lock lock(stream_lock);
        *handle = cudaEvent_t(last_handle += 16);
        events[*handle] = {flags, current_ordinal()};
        return cudaSuccess;
    });
}

API cudaError_t cudaEventCreate(cudaEvent_t* handle) {
    return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

API cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    return runtime_call(__func__, [&] {
        Lock lock(stream_lock);
        return events.erase(handle) ? cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

API cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
    return runtime_call(__func__, [&] { return record_event(handle, stream); });
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
    return cudaEventRecord(handle, stream);
}

API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
    return runtime_call(__func__, [&] { return wait_for_event(stream, handle, flags); });
}

// Like cuEventQuery, this needs no current context. NCCL's watchdog in torch 2.6 has none, and
// would otherwise open one on device 0 in every rank.
API cudaError_t cudaEventQuery(cudaEvent_t handle) {
    auto query = [&] { return query_event(handle); };
    return remember(cudaError_t(driver_call_without_context(__func__, query)));
}

API cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    return runtime_call(__func__, [&] { return synchronize_event(handle); });
}

API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
    return runtime_call(__func__, [&] { return elapsed_time(milliseconds, from, to); });
}
