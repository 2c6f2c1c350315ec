// A stream is a queue with a thread. Device times are worked out from when work was queued and
// how long it lasts, so a thread that wakes late delays the host but moves no timestamp.
#include "streams.h"

#include <algorithm>

static auto& task_done = immortal<std::condition_variable>();
static auto& streams = immortal<std::map<std::pair<cudaStream_t, int>, Stream>>();

// The null, legacy and per-thread handles all mean the current device's default stream.
static bool is_default(cudaStream_t handle) { return handle <= cudaStreamPerThread; }

// Default streams are keyed by their device, and all others by their handle alone.
Stream& find_stream(cudaStream_t handle) {
    if (!is_default(handle)) return streams.at({handle, 0});
    Stream& stream = streams[{nullptr, current_ordinal()}];
    stream.device = current_ordinal();
    return stream;
}

static void run_tasks(Stream* stream) {
    Lock lock(stream_lock);
    Time clock = 0;
    while (true) {
        stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
        auto [queued_at, task] = std::move(stream->queue.front());
        stream->queue.pop_front();
        lock.unlock();
        clock = task(std::max(clock, queued_at));
        sleep_until(clock);
        lock.lock();
        stream->done++;
        task_done.notify_all();
    }
}

cudaError_t push(Lock& lock, Stream& stream, Task task) {
    if (Capture* capture = stream.capture) {
        if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
        capture->nodes.push_back(std::move(task));
        stream.dependencies[&stream] = capture->nodes.size();
        return cudaSuccess;
    }
    static const uint64_t depth = setting("EMULATOR_QUEUE_DEPTH");
    auto has_room = [&] { return !depth || stream.queued - stream.done < depth; };
    if (!has_room()) {
        HostSync sync("queue_full", stream.handle);
        task_done.wait(lock, has_room);
    }
    if (stream.queued++ == 0) std::thread(run_tasks, &stream).detach();
    stream.queue.emplace_back(now(), std::move(task));
    stream.has_work.notify_one();
    return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t handle, Task task) {
    Lock lock(stream_lock);
    return push(lock, find_stream(handle), std::move(task));
}

// Handles count up, so that two runs of a job can be compared stream by stream. The driver's
// have a range of their own, so that a tool's stream does not renumber torch's.
cudaError_t create_stream(cudaStream_t* handle, unsigned flags, int priority, Creator creator) {
    static uintptr_t last_of_runtime = 0, last_of_driver = 1 << 24;
    Lock lock(stream_lock);
    *handle = cudaStream_t((creator == Creator::DRIVER ? last_of_driver : last_of_runtime) += 16);
    Stream& stream = streams[{*handle, 0}];
    stream.handle = *handle;
    stream.device = current_ordinal();
    stream.priority = priority;
    const char* name = flags & cudaStreamNonBlocking ? "non_blocking" : "blocking";
    log_record({.kind = "stream", .name = name, .stream = *handle});
    return cudaSuccess;
}

// The host may not ask about a stream that is being captured.
static cudaError_t check_observable(Stream& stream, const char* call) {
    if (!stream.capture) return check_unsafe_call(call);
    return invalidate(stream.capture, call, cudaErrorStreamCaptureUnsupported);
}

static void wait_until_done(Lock& lock, Stream& stream) {
    uint64_t queued = stream.queued;
    task_done.wait(lock, [&] { return stream.done >= queued; });
}

cudaError_t query_stream(cudaStream_t handle) {
    TRY(SCRIPTED(cuStreamQuery, current_ordinal()));
    Lock lock(stream_lock);
    Stream& stream = find_stream(handle);
    TRY(check_observable(stream, "stream_query"));
    return stream.done == stream.queued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t synchronize_stream(cudaStream_t handle, const char* reason) {
    Lock lock(stream_lock);
    Stream& stream = find_stream(handle);
    TRY(check_observable(stream, "stream_synchronize"));
    HostSync sync(reason, stream.handle);
    wait_until_done(lock, stream);
    return cudaSuccess;
}

void wait_for_device(const char* reason) {
    HostSync sync(reason);
    Lock lock(stream_lock);
    for (auto& [key, stream] : streams)
        if (stream.device == current_ordinal()) wait_until_done(lock, stream);
}

cudaError_t synchronize_device() {
    if (Lock lock(stream_lock); Capture* capture = any_capture())
        return invalidate(capture, "device_synchronize", cudaErrorStreamCaptureUnsupported);
    wait_for_device("device");
    return cudaSuccess;
}

API cudaError_t cudaDeviceSynchronize() {
    return runtime_call(__func__, [] { return synchronize_device(); });
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) {
    return runtime_call(__func__,
                        [&] { return create_stream(handle, flags, priority, Creator::RUNTIME); });
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

API cudaError_t cudaStreamCreate(cudaStream_t* handle) {
    return cudaStreamCreateWithPriority(handle, cudaStreamDefault, 0);
}

API cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

API cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
    Lock lock(stream_lock);
    *priority = find_stream(handle).priority;
    return cudaSuccess;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    return runtime_call(__func__, [&] { return synchronize_stream(handle, "stream"); });
}

API cudaError_t cudaStreamQuery(cudaStream_t handle) {
    return runtime_call(__func__, [&] { return query_stream(handle); });
}

API cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
    Task call = [=](Time) {
        function(data);
        return now();
    };
    return runtime_call(__func__, [&] { return enqueue(handle, call); });
}
