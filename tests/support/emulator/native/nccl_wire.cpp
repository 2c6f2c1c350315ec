// The network between ranks: its speed and its buffers.
#include "nccl_model.h"

static std::atomic<double> scripted_wire_speed;

API void emulatorSetWireSpeed(double megabytes_per_second) {
    scripted_wire_speed = megabytes_per_second;
}

double own_wire_speed() {
    static const double initial = setting("EMULATOR_NCCL_MB_S");
    return scripted_wire_speed > 0 ? scripted_wire_speed.load() : initial;
}

Time wire_time(size_t bytes, double speed) {
    static const double latency = setting("EMULATOR_NCCL_US");
    return (latency + bytes / speed) * MICROSECOND;
}

uint64_t Outbox::post(Kind kind, const void* data, size_t bytes, Time at) {
    Message& message = (*this)[posted + 1];
    message.kind = kind;
    message.bytes = bytes;
    message.posted_at = at;
    message.wire_speed = own_wire_speed();
    if (data && bytes <= LARGEST_PAYLOAD) memcpy(message.payload, data, bytes);
    return ++posted;
}

// With a buffer of 512 KiB and messages of 200 KiB, messages 4 and 5 fit together but 3 does not
// fit as well, so `last_unbuffered(5)` is 3.
uint64_t Outbox::last_unbuffered(uint64_t number) {
    static const size_t capacity = setting("EMULATOR_NCCL_BUFFER_KIB") * 1024;
    uint64_t last = number;
    for (size_t buffered = 0; last > 0 && number - last < BUFFER_SLOTS - 1; last--) {
        buffered += (*this)[last].bytes;
        if (buffered > capacity) break;
    }
    return last;
}
