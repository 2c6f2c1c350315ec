"""Judges each NVLink: whether it has gone down, and whether its errors are rising."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuvitals.devices.health.model import HealthReason, Past
from gpuvitals.devices.model import Device, NvLink

ERRORS_COUNT_FOR = 900.0  # Seconds.
# With these kinds data was lost or the link had to be trained again, so one error is too many.
_NEVER_HARMLESS = ("recovery", "receive", "symbol")
# The link corrects the others by itself. This is DCGM's 100 a second, over one reading's 30 s.
_TOO_MANY_CORRECTED = 3000


@dataclass
class _Errors:
    links: Sequence[NvLink] = ()
    rose: dict[int, tuple[float, str]] = field(default_factory=dict)  # When and what, by link.


class NvlinkJudge:
    """Judges links by the best that they have been, since many healthy ones have no bridge.

    GPUs of one model that sit on an NVSwitch fabric are wired alike, so they share one baseline.
    """

    def __init__(self) -> None:
        self._most_up: dict[str, float] = {}
        self._errors: dict[str, _Errors] = {}

    def learn(self, device: Device) -> None:
        up, key = device.readings.get("nvlink_links_up", 0), _baseline_key(device)
        if up > self._most_up.get(key, 0):
            self._most_up[key] = up

    def judge(self, device: Device, past: Past, now: float) -> Iterator[HealthReason]:
        if not device.readings.get("mig_enabled"):  # Some drivers call every link down under MIG.
            yield from self._from_states(device, past)
        if device.nvlinks:
            yield from self._from_errors(device, past, now)

    def _from_states(self, device: Device, past: Past) -> Iterator[HealthReason]:
        if (up := device.readings.get("nvlink_links_up")) is None:
            return
        best = max(self._most_up.get(_baseline_key(device), 0), len(past.links_up))
        if up >= best:
            return
        down = [link.link for link in device.nvlinks if not link.up]
        # Unless all were due to be up, only a link that has been up is known to be at fault.
        lost = down if up + len(down) == best else [n for n in down if n in past.links_up]
        tally = f"{up:.0f} of {best:.0f} NVLinks are up"
        verb = "is" if len(lost) == 1 else "are"
        text = f"{_named(lost)} {verb} down, so only {tally}" if lost else f"Only {tally}"
        detail = f"{text}. Drain and reset the GPU."
        yield HealthReason("nvlink_down", "degraded", detail, tuple(lost))

    def _from_errors(self, device: Device, past: Past, now: float) -> Iterator[HealthReason]:
        errors = self._errors.get(device.uuid) or self._errors.setdefault(device.uuid, _Errors())
        if device.nvlinks is not errors.links and any(link.errors for link in device.nvlinks):
            before = {link.link: link.errors for link in errors.links}
            for link in device.nvlinks:
                for kind, count in link.errors.items():
                    rise = count - before.get(link.link, {}).get(kind, count)
                    if rise >= (1 if kind in _NEVER_HARMLESS else _TOO_MANY_CORRECTED):
                        errors.rose[link.link] = now, kind
            errors.links = device.nvlinks
        if not errors.rose:
            return
        since = max(now - ERRORS_COUNT_FOR, past.reset_at)
        if recent := {link: kind for link, (at, kind) in sorted(errors.rose.items()) if at > since}:
            kinds = ", ".join(sorted(set(recent.values())))
            detail = (
                f"Errors ({kinds}) are rising on {_named(list(recent))}. "
                "Reset the GPU once its jobs have ended, and have the link inspected if they go on."
            )
            yield HealthReason("nvlink_errors", "degraded", detail, tuple(recent))


def _baseline_key(device: Device) -> str:
    return device.name if "fabric_state" in device.readings else device.uuid


def _named(links: Sequence[int]) -> str:
    return f"NVLink{'s' if len(links) > 1 else ''} {', '.join(map(str, links))}"
