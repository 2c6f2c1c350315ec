// What the ranks of a communicator share through a file, and the operations that they queue.
#pragma once
#include <unistd.h>

#include <string>

#include "launch.h"

// nccl.h includes these three, which need headers that none of torch's wheels has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

constexpr int MAX_RANKS = 8;

// Larger operations take their time, but move no data.
constexpr size_t LARGEST_PAYLOAD = 64 << 10;

// NCCL's buffer between two ranks has this many slots, which bounds how far a sender runs ahead.
constexpr uint64_t BUFFER_SLOTS = 8;

enum class Kind {
    ALL_REDUCE,
    REDUCE,
    BROADCAST,
    ALL_GATHER,
    GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    SEND,
    RECV,
    SETUP
};

// One rank's part in one operation.
struct Message {
    Kind kind;
    size_t bytes;
    Time posted_at;
    double wire_speed;
    char payload[LARGEST_PAYLOAD];
};

// What one rank has posted, numbered from 1. Ranks can be a buffer apart in either direction,
// so the ring keeps two buffers' worth.
struct Outbox {
    std::atomic<uint64_t> posted;
    Message ring[2 * BUFFER_SLOTS];

    Message& operator[](uint64_t number) { return ring[number % std::size(ring)]; }
    uint64_t post(Kind kind, const void* data, size_t bytes, Time at);

    // Returns the last message that must be received before message `number` fits into the
    // buffer. For a message that is larger than the buffer, that is the message itself.
    uint64_t last_unbuffered(uint64_t number);
};

// The sends of one rank to another, and the receives that answer them.
struct Channel {
    Outbox sends;
    std::atomic<uint64_t> received;
    Time receive_started[2 * BUFFER_SLOTS];
    Time receive_ended[2 * BUFFER_SLOTS];
};

struct SharedState {
    std::atomic<uint32_t> changes;  // A futex, on which waiting ranks sleep.
    std::atomic<int> pids[MAX_RANKS];
    std::atomic<bool> closed[MAX_RANKS];
    Outbox setups[MAX_RANKS];
    Outbox collectives[MAX_RANKS];
    Channel channels[MAX_RANKS][MAX_RANKS];
};

// A set of ranks, with one bit for each.
using Ranks = uint32_t;

struct ncclComm {
    std::string name;
    int size;
    int rank;
    SharedState* shared;
    int splits = 0;
    std::shared_ptr<Marker> last_launch;
    std::atomic<bool> aborted = false;
    std::atomic<Ranks> awaited = 0;
    std::atomic<ncclResult_t> async_error = ncclSuccess;

    void notify();

    // Blocks until `missing` returns no rank. Returns false if the communicator is aborted.
    bool wait_for(const std::function<Ranks()>& missing);
};

struct Operation {
    Kind kind;
    const void* from;
    void* to;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t reduction;
    int peer;  // The root of a collective, or -1.
    ncclComm_t comm;
    cudaStream_t stream;
    Time issued = now();
    long thread = gettid();

    size_t bytes() const;
};

// Returns how long that many bytes take at that speed, in MB/s.
Time wire_time(size_t bytes, double speed);
double own_wire_speed();
void log_operation(const Operation& operation, Time start, Time arrived, Time end);

// These run on a stream's thread, from the device time `start`, and return when they end.
Time run_collective(const Operation& operation, Time start);
Time run_transfers(const std::vector<Operation>& transfers, Time start);
