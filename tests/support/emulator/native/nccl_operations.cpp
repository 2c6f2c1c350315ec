// NCCL's operations and groups. A group becomes one kernel for each of its communicators.
#include "nccl_model.h"

// These follow the order of ncclDataType_t and of Kind.
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr const char* KIND_NAMES[] = {"all_reduce", "reduce", "broadcast",
                                      "all_gather", "gather", "reduce_scatter",
                                      "all_to_all", "send",   "recv"};
constexpr int NO_PEER = -1;

static thread_local int group_depth;
static thread_local std::vector<Operation> group;

size_t Operation::bytes() const { return count * TYPE_BYTES[type]; }

// An operation in a graph is issued anew by each replay.
void log_operation(const Operation& operation, Time start, Time arrived, Time end) {
    log_record({.kind = "nccl",
                .name = KIND_NAMES[int(operation.kind)],
                .stream = operation.stream,
                .bytes = operation.bytes(),
                .ranks = operation.comm->size,
                .peer = operation.peer,
                .issued = operation.issued ? operation.issued : start,
                .start = start,
                .arrived = arrived,
                .end = end,
                .thread = operation.thread});
}

static Time run_group(const std::vector<Operation>& operations, Time clock) {
    std::vector<Operation> transfers;
    for (const Operation& operation : operations) {
        if (operation.kind == Kind::SEND || operation.kind == Kind::RECV)
            transfers.push_back(operation);
        else
            clock = run_collective(operation, clock);
    }
    return transfers.empty() ? clock : run_transfers(transfers, clock);
}

// Launches on one communicator run in order, whatever their streams. That wait is NCCL's own, so
// the log leaves it out.
static cudaError_t launch_group(ncclComm& comm, std::vector<Operation>& operations) {
    TRY(bind_context("ncclGroupEnd"));
    cudaStream_t handle = operations[0].stream;
    bool captured = capture_status(handle) != cudaStreamCaptureStatusNone;
    if (captured)
        for (Operation& operation : operations) operation.issued = 0;
    if (Lock lock(stream_lock); !captured && comm.last_launch)
        TRY(push_wait(lock, find_stream(handle), comm.last_launch, nullptr));
    TRY(launch(EXTENDED_LAUNCH, handle, [=](Time start) { return run_group(operations, start); }));
    Lock lock(stream_lock);
    return captured ? cudaSuccess : push_marker(lock, find_stream(handle), comm.last_launch);
}

static ncclResult_t flush_group() {
    std::map<ncclComm_t, std::vector<Operation>> by_communicator;
    for (const Operation& operation : group) by_communicator[operation.comm].push_back(operation);
    group.clear();
    for (auto& [comm, operations] : by_communicator)
        if (launch_group(*comm, operations)) return ncclUnhandledCudaError;
    return ncclSuccess;
}

static ncclResult_t submit(Operation operation) {
    group.push_back(operation);
    return group_depth ? ncclSuccess : flush_group();
}

API ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

API ncclResult_t ncclGroupEnd() {
    if (!group_depth) return ncclInvalidUsage;
    return --group_depth ? ncclSuccess : flush_group();
}

API ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void*, ncclDataType_t,
                                          ncclScalarResidence_t, ncclComm_t) {
    *reduction = ncclSum;
    return ncclSuccess;
}

API ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

API ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::ALL_REDUCE, from, to, count, type, reduction, NO_PEER, comm, stream});
}

API ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                            ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::REDUCE, from, to, count, type, reduction, root, comm, stream});
}

API ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                                   ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::REDUCE_SCATTER, from, to, count, type, reduction, NO_PEER, comm, stream});
}

API ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream) {
    if (root != comm->rank) from = nullptr;
    return submit({Kind::BROADCAST, from, to, count, type, ncclSum, root, comm, stream});
}

API ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

API ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::ALL_GATHER, from, to, count, type, ncclSum, NO_PEER, comm, stream});
}

API ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                            ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::GATHER, from, to, count, type, ncclSum, root, comm, stream});
}

API ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                              ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::ALL_TO_ALL, from, to, count, type, ncclSum, NO_PEER, comm, stream});
}

API ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                          ncclComm_t comm, cudaStream_t stream) {
    return submit({Kind::SEND, from, nullptr, count, type, ncclSum, peer, comm, stream});
}

API ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
    return submit({Kind::RECV, nullptr, to, count, type, ncclSum, peer, comm, stream});
}
