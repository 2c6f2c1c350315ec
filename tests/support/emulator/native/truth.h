// The counters and the log from which truth.py tells a job what really happened.
#pragma once
#include <atomic>

#include "common.h"

// One entry of the log. truth.py says what each field means for each kind.
struct Record {
    const char* kind;
    const char* name;
    cudaStream_t stream = nullptr;
    cudaStream_t source = nullptr;
    size_t bytes = 0;
    int ranks = 0;
    int peer = -1;
    Time issued = now();
    Time start = 0;
    Time arrived = 0;
    Time end = 0;
    long thread = 0;
};

std::atomic<int64_t>& counter(const char* name);

// Appends to the log. An entry that may never end is logged first and given its times later.
Record* log_record(Record record);
void set_times(Record* record, Time start, Time end);

// Logs that the host waits for the device, for as long as this object lives.
class HostSync {
  public:
    explicit HostSync(const char* name, cudaStream_t stream = nullptr)
        : record_(log_record({.kind = "sync", .name = name, .stream = stream})) {}
    ~HostSync() { set_times(record_, record_->issued, now()); }

  private:
    Record* record_;
};
