// Keeps the counters and the log, and hands them to truth.py as JSON.
#include "truth.h"

#include <unistd.h>

#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <string>

static auto& truth_lock = immortal<std::mutex>();
static auto& counters = immortal<std::map<std::string, std::atomic<int64_t>>>();
static auto& records = immortal<std::deque<Record>>();

// Holds the last answer until the thread asks again.
static thread_local std::string answer;

std::atomic<int64_t>& counter(const char* name) {
    std::lock_guard guard(truth_lock);
    return counters[name];
}

Record* log_record(Record record) {
    static thread_local long thread = gettid();
    if (!record.thread) record.thread = thread;
    std::lock_guard guard(truth_lock);
    return &records.emplace_back(record);
}

void set_times(Record* record, Time start, Time end) {
    std::lock_guard guard(truth_lock);
    record->start = start;
    record->end = end;
}

API const char* emulatorCounters() {
    std::lock_guard guard(truth_lock);
    answer = "{";
    for (auto& [name, value] : counters) {
        if (answer.size() > 1) answer += ",";
        answer += '"' + name + "\":" + std::to_string(value);
    }
    return answer.append("}").c_str();
}

// Gives each record as an array in the order of its fields. An empty `kind` matches all.
API const char* emulatorLog(const char* kind, Time since) {
    std::lock_guard guard(truth_lock);
    answer = "[";
    for (const Record& r : records) {
        if (r.issued < since || (*kind && strcmp(kind, r.kind))) continue;
        char row[512];
        snprintf(row, sizeof row, R"(%s["%s","%s",%lu,%lu,%zu,%d,%d,%ld,%ld,%ld,%ld,%ld])",
                 answer.size() > 1 ? "," : "", r.kind, r.name, uintptr_t(r.stream),
                 uintptr_t(r.source), r.bytes, r.ranks, r.peer, r.issued, r.start, r.arrived, r.end,
                 r.thread);
        answer += row;
    }
    return answer.append("]").c_str();
}

// The emulated CUPTI counts through this.
API void emulatorCount(const char* name) { counter(name)++; }
