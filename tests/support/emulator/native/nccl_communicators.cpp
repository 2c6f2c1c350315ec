// The life of a communicator: how ranks join it, wait on it, notice a dead peer and abort.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <fstream>
#include <random>

#include "nccl_model.h"

void ncclComm::notify() {
    shared->changes++;
    syscall(SYS_futex, &shared->changes, FUTEX_WAKE, INT32_MAX);
}

bool ncclComm::wait_for(const std::function<Ranks()>& missing) {
    while (true) {
        uint32_t seen = shared->changes;
        if (aborted) return false;
        Ranks ranks = missing();
        awaited = ranks;
        if (!ranks) return true;
        syscall(SYS_futex, &shared->changes, FUTEX_WAIT, seen, nullptr);
    }
}

// Blocks the host until every rank has posted. Returns the messages' number, or 0 after an abort.
static uint64_t exchange_on_host(ncclComm& comm, const void* data, size_t bytes) {
    uint64_t number = comm.shared->setups[comm.rank].post(Kind::SETUP, data, bytes, now());
    comm.notify();
    bool complete = comm.wait_for([&] {
        Ranks missing = 0;
        for (int rank = 0; rank < comm.size; rank++)
            if (comm.shared->setups[rank].posted < number) missing |= 1 << rank;
        return missing;
    });
    return complete ? number : 0;
}

static ncclResult_t join(ncclComm_t* made, const std::string& name, int size, int rank) {
    if (size > MAX_RANKS || rank < 0 || rank >= size) return ncclInvalidArgument;
    if (bind_context("ncclCommInitRank")) return ncclUnhandledCudaError;
    std::string path = "/dev/shm/emulated-nccl-" + name;
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return ncclSystemError;
    void* mapping = MAP_FAILED;
    if (ftruncate(file, sizeof(SharedState)) == 0)
        mapping = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapping == MAP_FAILED) return ncclSystemError;
    ncclComm_t comm = *made = new ncclComm{name, size, rank, (SharedState*)mapping};
    comm->shared->pids[rank] = getpid();
    exchange_on_host(*comm, nullptr, 0);
    unlink(path.c_str());
    return ncclSuccess;
}

// A zombie counts as dead, because its sockets are closed.
static bool is_running(int pid) {
    std::string status;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
    size_t name_end = status.rfind(") ");
    return name_end != std::string::npos && !strchr("ZX", status[name_end + 2]);
}

// Over sockets, NCCL reports a closed connection when an operation needs that peer, and the
// kernel keeps waiting until the communicator is aborted. Over NVLink it reports nothing.
API ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    static const bool notices = setting("EMULATOR_NOTICE_DEAD_PEER");
    for (int rank = 0; notices && rank < comm->size; rank++) {
        auto is_awaited = [&] { return comm->awaited >> rank & 1; };
        if (!is_awaited()) continue;
        bool gone = comm->shared->closed[rank] || !is_running(comm->shared->pids[rank]);
        if (gone && is_awaited()) comm->async_error = ncclRemoteError;
    }
    *error = comm->async_error;
    return ncclSuccess;
}

API const char* ncclGetLastError(ncclComm_t) { return ""; }

API ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

API ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%d-%x", getpid(), std::random_device()());
    return ncclSuccess;
}

API ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    return join(comm, id.internal, size, rank);
}

API ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                        ncclConfig_t*) {
    return join(comm, id.internal, size, rank);
}

// Ranks of one colour form a communicator, ordered by their key and then by their old rank.
API ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                               ncclConfig_t*) {
    struct Choice {
        int color, key;
    } own{color, key};
    uint64_t number = exchange_on_host(*parent, &own, sizeof own);
    if (!number) return ncclInternalError;
    int size = 0, rank = 0;
    for (int other = 0; other < parent->size; other++) {
        Choice theirs;
        memcpy(&theirs, parent->shared->setups[other][number].payload, sizeof theirs);
        if (theirs.color != color) continue;
        size++;
        rank += std::pair(theirs.key, other) < std::pair(key, parent->rank);
    }
    std::string name = parent->name + "." + std::to_string(parent->splits++);
    *comm = nullptr;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    return join(comm, name + "c" + std::to_string(color), size, rank);
}

API ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    comm->aborted = true;
    comm->shared->closed[comm->rank] = true;
    comm->notify();
    return ncclSuccess;
}

API ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    HostSync sync("nccl_finalize");
    Lock lock(stream_lock);
    if (auto last = comm->last_launch) last->reached.wait(lock, [&] { return last->reached_at; });
    return ncclSuccess;
}

API ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    ncclCommFinalize(comm);
    comm->shared->closed[comm->rank] = true;
    return ncclSuccess;
}

API ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
    *size = comm->size;
    return ncclSuccess;
}

API ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

API ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
    *handle = buffer;
    return ncclSuccess;
}

API ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
