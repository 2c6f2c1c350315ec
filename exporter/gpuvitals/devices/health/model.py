"""A GPU's errors and overall health."""

from msgspec import Struct

HEALTH_STATES = ("ok", "degraded", "failed")
XID_SOURCES = ("nvml", "kernel_log")


class Xid(Struct, frozen=True):
    """One XID code on one GPU. `xid_catalogue.describe` says what it means."""

    code: int
    count: int
    last_seen_at: float  # Unix time.
    severity: str = ""  # As its line in the kernel log gave it. Most leave it to the code.


class Past(Struct, frozen=True):
    """What is remembered of one GPU since the machine started."""

    held_xids: tuple[Xid, ...] = ()  # Those that wait for a reset.
    reset_at: float = 0.0  # The Unix time of the last reset that is known.
    links_up: frozenset[int] = frozenset()  # The NVLinks that have been up.


class HealthReason(Struct, frozen=True):
    code: str  # For labels.
    state: str  # What it makes the GPU: degraded or failed.
    detail: str  # A sentence for people.
    links: tuple[int, ...] = ()  # The NVLinks at fault, where they are known.


class Health(Struct, frozen=True):
    state: str = "ok"
    reasons: tuple[HealthReason, ...] = ()  # The worst first.
