// Streams, events and stream capture, which share one lock.
#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "context.h"

// Work on a device. It is given the device time at which it starts, and returns when it ends.
using Task = std::function<Time(Time)>;

struct Stream;

// For each stream of a capture, the number of its last node that is known to come earlier.
using Dependencies = std::map<Stream*, size_t>;

// A capture in progress, and afterwards its graph.
struct CUgraph_st {
    unsigned long long id;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    Stream* origin;
    std::set<Stream*> members;
    std::vector<Task> nodes;
    bool invalidated = false;
};
using Capture = CUgraph_st;

struct Stream {
    cudaStream_t handle;
    int device;
    int priority;
    std::deque<std::pair<Time, Task>> queue;
    std::condition_variable has_work;
    uint64_t queued = 0;
    uint64_t done = 0;
    Capture* capture = nullptr;
    Dependencies dependencies;
};

// The place in a stream where an event was recorded. `reached_at` is 0 until the device is there.
struct Marker {
    Time reached_at = 0;
    std::condition_variable reached;
};

using Lock = std::unique_lock<std::mutex>;
inline auto& stream_lock = immortal<std::mutex>();

// The caller of these holds `stream_lock`.
Stream& find_stream(cudaStream_t handle);
cudaError_t push(Lock& lock, Stream& stream, Task task);
cudaError_t push_marker(Lock& lock, Stream& stream, std::shared_ptr<Marker>& marker);
cudaError_t push_wait(Lock& lock, Stream& stream, std::shared_ptr<Marker> marker, Record* record);
Capture* find_capture(unsigned long long id);
Capture* any_capture();
cudaError_t invalidate(Capture* capture, const char* call, cudaError_t error);
cudaError_t check_unsafe_call(const char* call);

// These take the lock themselves. `reason` names the synchronisation in the log.
enum class Creator { RUNTIME, DRIVER };
cudaError_t create_stream(cudaStream_t* handle, unsigned flags, int priority, Creator creator);
cudaError_t enqueue(cudaStream_t handle, Task task);
cudaError_t query_stream(cudaStream_t handle);
cudaError_t synchronize_stream(cudaStream_t handle, const char* reason);
cudaError_t synchronize_device();
void wait_for_device(const char* reason);
cudaError_t query_event(cudaEvent_t handle);
cudaError_t elapsed_time(float* milliseconds, cudaEvent_t from, cudaEvent_t to);
cudaStreamCaptureStatus capture_status(cudaStream_t handle);
