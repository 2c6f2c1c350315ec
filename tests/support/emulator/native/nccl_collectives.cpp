// A collective ends when its last rank has reached it, plus its time on the slowest rank's wire.
// Ranks that disagree on an operation's kind or size hang.
//
// A broadcast is a chain that starts at the root. If it fits into NCCL's buffer, a rank needs only
// the ranks before it in the chain, so the root finishes without waiting for anyone.
#include <algorithm>

#include "nccl_model.h"

static Message& message_of(const Operation& operation, int rank, uint64_t number) {
    return operation.comm->shared->collectives[rank][number];
}

template <class T>
static T combine(ncclRedOp_t reduction, T total, T value) {
    switch (reduction) {
        case ncclMax: return std::max(total, value);
        case ncclMin: return std::min(total, value);
        case ncclProd: return total * value;
        default: return total + value;
    }
}

template <class T>
static void reduce_as(const Operation& operation, uint64_t number) {
    ncclComm& comm = *operation.comm;
    size_t first = operation.kind == Kind::REDUCE_SCATTER ? operation.count * comm.rank : 0;
    for (size_t index = 0; index < operation.count; index++) {
        auto value = [&](int rank) {
            return ((T*)message_of(operation, rank, number).payload)[first + index];
        };
        T total = value(0);
        for (int rank = 1; rank < comm.size; rank++)
            total = combine(operation.reduction, total, value(rank));
        ((T*)operation.to)[index] = operation.reduction == ncclAvg ? total / comm.size : total;
    }
}

static void reduce(const Operation& operation, uint64_t number) {
    switch (operation.type) {
        case ncclFloat32: return reduce_as<float>(operation, number);
        case ncclFloat64: return reduce_as<double>(operation, number);
        case ncclInt32: return reduce_as<int32_t>(operation, number);
        case ncclInt64: return reduce_as<int64_t>(operation, number);
        case ncclUint8: return reduce_as<uint8_t>(operation, number);
        default: return;
    }
}

static void concatenate(const Operation& operation, uint64_t number) {
    size_t bytes = operation.bytes();
    size_t offset = operation.kind == Kind::ALL_TO_ALL ? operation.comm->rank * bytes : 0;
    for (int rank = 0; rank < operation.comm->size; rank++) {
        const char* payload = message_of(operation, rank, number).payload;
        memcpy((char*)operation.to + rank * bytes, payload + offset, bytes);
    }
}

static void write_result(const Operation& operation, uint64_t number) {
    Kind kind = operation.kind;
    bool for_root_only = kind == Kind::REDUCE || kind == Kind::GATHER;
    if (for_root_only && operation.peer != operation.comm->rank) return;
    if (kind == Kind::BROADCAST) {
        const char* payload = message_of(operation, operation.peer, number).payload;
        memcpy(operation.to, payload, operation.bytes());
    } else if (kind == Kind::ALL_GATHER || kind == Kind::GATHER || kind == Kind::ALL_TO_ALL) {
        concatenate(operation, number);
    } else {
        reduce(operation, number);
    }
}

// Returns the collective that `rank` must have reached before this rank can finish `number`.
static uint64_t needed_from(const Operation& operation, int rank, uint64_t number) {
    ncclComm& comm = *operation.comm;
    auto place_in_chain = [&](int of) { return (of - operation.peer + comm.size) % comm.size; };
    if (operation.kind != Kind::BROADCAST || place_in_chain(rank) <= place_in_chain(comm.rank))
        return number;
    return comm.shared->collectives[comm.rank].last_unbuffered(number);
}

static Ranks missing_ranks(const Operation& operation, uint64_t number) {
    ncclComm& comm = *operation.comm;
    Ranks missing = 0;
    for (int rank = 0; rank < comm.size; rank++) {
        uint64_t needed = needed_from(operation, rank, number);
        if (!needed) continue;
        Message& own = message_of(operation, comm.rank, needed);
        Message& theirs = message_of(operation, rank, needed);
        bool reached = comm.shared->collectives[rank].posted >= needed;
        if (!reached || theirs.kind != own.kind || theirs.bytes != own.bytes) missing |= 1 << rank;
    }
    return missing;
}

Time run_collective(const Operation& operation, Time start) {
    ncclComm& comm = *operation.comm;
    if (comm.aborted) return start;
    bool sends_to_each =
        operation.kind == Kind::REDUCE_SCATTER || operation.kind == Kind::ALL_TO_ALL;
    size_t sent = operation.bytes() * (sends_to_each ? comm.size : 1);
    Outbox& outbox = comm.shared->collectives[comm.rank];
    uint64_t number = outbox.post(operation.kind, operation.from, sent, start);
    comm.notify();
    if (!comm.wait_for([&] { return missing_ranks(operation, number); })) return now();

    Time arrived = start;
    double speed = outbox[number].wire_speed;
    for (int rank = 0; rank < comm.size; rank++) {
        uint64_t needed = needed_from(operation, rank, number);
        if (!needed) continue;
        Message& theirs = message_of(operation, rank, needed);
        arrived = std::max(arrived, theirs.posted_at);
        if (needed == number) speed = std::min(speed, theirs.wire_speed);
    }
    if (sent <= LARGEST_PAYLOAD) write_result(operation, number);
    size_t on_wire = operation.kind == Kind::ALL_GATHER ? sent * comm.size : sent;
    Time end = arrived + wire_time(on_wire, speed);
    log_operation(operation, start, arrived, end);
    return end;
}
