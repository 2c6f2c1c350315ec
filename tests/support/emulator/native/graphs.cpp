// Stream capture, with the calls that it forbids, and the replay of graphs.
#include "launch.h"

struct CUgraphExec_st {
    std::shared_ptr<const std::vector<Task>> nodes;
};

static auto& captures = immortal<std::map<unsigned long long, Capture*>>();
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture* find_capture(unsigned long long id) {
    auto found = captures.find(id);
    return found == captures.end() ? nullptr : found->second;
}

Capture* any_capture() { return captures.empty() ? nullptr : captures.begin()->second; }

// Logs a forbidden call, and spoils the capture unless that has already ended.
cudaError_t invalidate(Capture* capture, const char* call, cudaError_t error) {
    log_record({.kind = "capture_error", .name = call});
    if (capture) capture->invalidated = true;
    return error;
}

// Follows cudaThreadExchangeStreamCaptureMode's documentation. A thread in relaxed mode may do
// anything. Any other is bound by its own captures that are not relaxed, and one in global mode
// by the global captures of other threads as well.
cudaError_t check_unsafe_call(const char* call) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    for (auto [id, capture] : captures) {
        bool own = capture->thread == std::this_thread::get_id();
        bool both_global = capture->mode == cudaStreamCaptureModeGlobal &&
                           thread_mode == cudaStreamCaptureModeGlobal;
        if (own ? capture->mode != cudaStreamCaptureModeRelaxed : both_global)
            return invalidate(capture, call, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

static cudaStreamCaptureStatus status_of(const Capture* capture) {
    if (!capture) return cudaStreamCaptureStatusNone;
    return capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
}

cudaStreamCaptureStatus capture_status(cudaStream_t handle) {
    Lock lock(stream_lock);
    return status_of(find_stream(handle).capture);
}

static cudaError_t begin_capture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    static unsigned long long last_id;
    if (handle <= cudaStreamLegacy) return cudaErrorStreamCaptureUnsupported;
    Lock lock(stream_lock);
    Stream& stream = find_stream(handle);
    if (stream.capture) return cudaErrorIllegalState;
    stream.capture = new Capture{++last_id, mode, std::this_thread::get_id(), &stream, {&stream}};
    captures[last_id] = stream.capture;
    return cudaSuccess;
}

// A capture can only end once its origin has waited for the last node of every other stream.
static cudaError_t check_complete(Capture& capture) {
    if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
    for (Stream* member : capture.members)
        if (capture.origin->dependencies[member] < member->dependencies[member])
            return invalidate(&capture, "unjoined_stream", cudaErrorStreamCaptureUnjoined);
    return cudaSuccess;
}

static cudaError_t end_capture(cudaStream_t handle, cudaGraph_t* graph) {
    Lock lock(stream_lock);
    Stream& stream = find_stream(handle);
    Capture* capture = stream.capture;
    if (!capture) return cudaErrorIllegalState;
    if (capture->origin != &stream)
        return invalidate(capture, "end_capture", cudaErrorStreamCaptureUnmatched);
    cudaError_t result = check_complete(*capture);
    for (Stream* member : capture->members) {
        member->capture = nullptr;
        member->dependencies.clear();
    }
    captures.erase(capture->id);
    if (result) delete capture;
    *graph = result ? nullptr : capture;
    return result;
}

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    return runtime_call(__func__, [&] { return begin_capture(handle, mode); });
}

API cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    return runtime_call(__func__, [&] { return end_capture(handle, graph); });
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
    return runtime_call(__func__, [&] {
        *status = capture_status(handle);
        return cudaSuccess;
    });
}

API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                         unsigned long long* id, cudaGraph_t* graph,
                                         const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                         const cudaGraphEdgeData**,
#endif
                                         size_t* dependency_count) {
    return runtime_call(__func__, [&] {
        Lock lock(stream_lock);
        Capture* capture = find_stream(handle).capture;
        *status = status_of(capture);
        if (id && capture) *id = capture->id;
        if (graph) *graph = capture;
        if (dependency_count) *dependency_count = 0;
        return cudaSuccess;
    });
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = graph->nodes.size();
    return cudaSuccess;
}

API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                              unsigned long long) {
    *executable = new CUgraphExec_st{std::make_shared<std::vector<Task>>(graph->nodes)};
    return cudaSuccess;
}

API cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                     unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

API cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete executable;
    return cudaSuccess;
}

// User objects are never destroyed, so a graph need not keep them.
API cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) {
    return cudaSuccess;
}

API cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

API cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
    return cudaSuccess;
}

// The nodes run one after another, in the order of their capture.
API cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Task replay = [nodes = executable->nodes](Time clock) {
        for (const Task& node : *nodes) {
            clock = node(clock);
            sleep_until(clock);
        }
        return clock;
    };
    return runtime_call(__func__, [&] { return launch(GRAPH_LAUNCH, stream, replay); });
}
