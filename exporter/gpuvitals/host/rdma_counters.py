"""The counters of an RDMA port that we read, under the kernel's names."""

from typing import NamedTuple

TRANSMIT, RECEIVE, ERROR, CONGESTION = "transmit", "receive", "error", "congestion"


class Limit(NamedTuple):
    """More than `errors` in `seconds` degrade the node."""

    errors: int
    seconds: float


class RdmaCounter(NamedTuple):
    folder: str
    name: str
    role: str
    bits: int = 64  # The InfiniBand specification's counters stop at their highest value.
    limit: Limit | None = None
    # True if it points at this port's own cable. Lost packets are counted by a bad port's peers.
    physical: bool = False
    scale: int = 1


def _link(name: str, bits: int, limit: Limit | None = None) -> RdmaCounter:
    return RdmaCounter("counters", name, ERROR, bits, limit, physical=limit is not None)


def _transport(name: str, limit: Limit | None = None) -> RdmaCounter:
    return RdmaCounter("hw_counters", name, ERROR, limit=limit)


_ANY = Limit(0, 900)
LINK_DOWNED = "link_downed"

COUNTERS = (
    # These count words of four bytes. An adapter without extended counters has 32 bits of them.
    RdmaCounter("counters", "port_xmit_data", TRANSMIT, 32, scale=4),
    RdmaCounter("counters", "port_rcv_data", RECEIVE, 32, scale=4),
    _link(LINK_DOWNED, 8),
    _link("symbol_error", 16, Limit(120, 3600)),  # The specification's bit error rate of 1e-12.
    _link("link_error_recovery", 8, Limit(5, 60)),
    _link("port_rcv_errors", 16, Limit(600, 60)),
    _link("local_link_integrity_errors", 4, _ANY),
    _link("excessive_buffer_overrun_errors", 4, _ANY),
    _link("port_rcv_remote_physical_errors", 16),
    _link("port_xmit_discards", 16),
    RdmaCounter("counters", "port_xmit_wait", CONGESTION, 32),
    # NVIDIA's adapters.
    RdmaCounter("hw_counters", "rx_icrc_encapsulated", ERROR, limit=Limit(600, 60), physical=True),
    _transport("local_ack_timeout_err", Limit(60, 60)),
    _transport("packet_seq_err"),
    _transport("out_of_sequence"),
    _transport("rnr_nak_retry_err"),  # A program that posts no receive causes it too.
    _transport("req_transport_retries_exceeded"),
    RdmaCounter("hw_counters", "np_cnp_sent", CONGESTION),
    RdmaCounter("hw_counters", "rp_cnp_handled", CONGESTION),
    RdmaCounter("hw_counters", "np_ecn_marked_roce_packets", CONGESTION),
    # Amazon's EFA. Other adapters have its byte counters as well as those above, which win.
    RdmaCounter("hw_counters", "tx_bytes", TRANSMIT),
    RdmaCounter("hw_counters", "rx_bytes", RECEIVE),
    _transport("rx_drops"),
    _transport("retrans_timeout_events", Limit(600, 60)),
    _transport("unresponsive_remote_events"),
    _transport("impaired_remote_conn_events"),
    RdmaCounter("hw_counters", "retrans_pkts", CONGESTION),
)
BY_NAME = {counter.name: counter for counter in COUNTERS}
