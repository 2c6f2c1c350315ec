"""What NVML's health mask and health summary say about a GPU's place in an NVSwitch fabric."""

from typing import NamedTuple

NOT_STARTED, IN_PROGRESS, COMPLETED = 1, 2, 3  # The states of a GPU's registration.


class Trouble(NamedTuple):
    stops_jobs: bool  # The others lower bandwidth or pass by themselves.
    text: str


# The mask has two bits for each condition, by their shift: 0 is not known, 1 true and 2 false.
_CONDITIONS = {
    4: Trouble(True, "a route is unhealthy"),
    0: Trouble(False, "bandwidth is degraded"),
    2: Trouble(False, "routes are being recovered"),
    6: Trouble(False, "it is recovering from an access timeout"),
}
# Then come four bits about the configuration: 0 is not known, 1 correct, and the rest a mistake.
_CONFIGURATION_SHIFT = 8
_MISTAKES = {
    2: "the system's GUID is wrong",
    3: "the chassis's serial number is wrong",
    4: "it is in no partition",
    5: "too few of its NVLinks are up",
    6: "its firmware does not fit the fabric",
    7: "its location is invalid",
    8: "its state is invalid",
}
_SUMMARIES = {
    2: Trouble(True, "the driver calls it unhealthy"),
    3: Trouble(False, "its capacity is limited"),
}


def troubles(mask: int, summary: int) -> list[Trouble]:
    found = [trouble for shift, trouble in _CONDITIONS.items() if mask >> shift & 3 == 1]
    if (mistake := mask >> _CONFIGURATION_SHIFT & 15) > 1:
        found.insert(0, Trouble(True, _MISTAKES.get(mistake, "its configuration is wrong")))
    return [*found, _SUMMARIES[summary]] if summary in _SUMMARIES else found
