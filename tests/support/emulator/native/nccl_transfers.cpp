// Sends and receives. A receive ends once both ranks have reached it, plus its time on the wire.
// A send ends when what is still unreceived fits into NCCL's buffer: a small one at once, and a
// large one together with its receive.
#include <algorithm>

#include "nccl_model.h"

struct Transfer {
    const Operation& operation;
    uint64_t number = 0;  // A send has one once it is posted.
    Time end = 0;
};

static void advance_send(Transfer& send, Time start) {
    const Operation& operation = send.operation;
    ncclComm& comm = *operation.comm;
    Channel& channel = comm.shared->channels[comm.rank][operation.peer];
    if (!send.number) {
        send.number = channel.sends.post(Kind::SEND, operation.from, operation.bytes(), start);
        comm.notify();
    }
    uint64_t needed = channel.sends.last_unbuffered(send.number);
    if (channel.received < needed) return;
    size_t slot = needed % std::size(channel.receive_ended);
    Time arrived = start;
    send.end = start + wire_time(operation.bytes(), channel.sends[send.number].wire_speed);
    if (needed) {
        arrived = std::max(arrived, channel.receive_started[slot]);
        send.end = std::max(send.end, channel.receive_ended[slot]);
    }
    log_operation(operation, start, arrived, send.end);
}

static void advance_receive(Transfer& receive, Time start) {
    const Operation& operation = receive.operation;
    ncclComm& comm = *operation.comm;
    Channel& channel = comm.shared->channels[operation.peer][comm.rank];
    uint64_t number = channel.received + 1;
    if (channel.sends.posted < number) return;
    Message& message = channel.sends[number];
    size_t bytes = std::min(operation.bytes(), message.bytes);
    if (message.bytes <= LARGEST_PAYLOAD) memcpy(operation.to, message.payload, bytes);
    Time arrived = std::max(start, message.posted_at);
    receive.end = arrived + wire_time(bytes, std::min(own_wire_speed(), message.wire_speed));
    size_t slot = number % std::size(channel.receive_ended);
    channel.receive_started[slot] = start;
    channel.receive_ended[slot] = receive.end;
    channel.received = number;
    comm.notify();
    log_operation(operation, start, arrived, receive.end);
}

// The transfers of a group make progress together, but those on one channel keep their order.
static Ranks advance_all(std::vector<Transfer>& transfers, Time start) {
    Ranks blocked_sends = 0, blocked_receives = 0;
    for (Transfer& transfer : transfers) {
        bool sends = transfer.operation.kind == Kind::SEND;
        Ranks& blocked = sends ? blocked_sends : blocked_receives;
        Ranks peer = 1 << transfer.operation.peer;
        if (transfer.end || blocked & peer) continue;
        (sends ? advance_send : advance_receive)(transfer, start);
        if (!transfer.end) blocked |= peer;
    }
    return blocked_sends | blocked_receives;
}

Time run_transfers(const std::vector<Operation>& operations, Time start) {
    std::vector<Transfer> transfers;
    for (const Operation& operation : operations) transfers.push_back({operation});
    if (!operations[0].comm->wait_for([&] { return advance_all(transfers, start); })) return now();
    Time end = start;
    for (const Transfer& transfer : transfers) end = std::max(end, transfer.end);
    return end;
}
