"""What each XID code means, and what to do about it.

The codes follow the driver's nverror.h, and the severities the immediate action in NVIDIA's XID
catalog. docs/health.md lists where they depart from it.
"""

import re
from typing import NamedTuple

SEVERITIES = ("critical", "warning", "application")
UNKNOWN_CODE = 999  # NVML's own number for an XID that it cannot name.
OFF_THE_BUS, RECOVERY_ACTION_CHANGED = 79, 154
# The recovery actions that stop all work: a GPU reset, a reboot, a bus reset and a system reboot.
URGENT_ACTIONS = (1, 2, 6, 7)
_NVLINK_CODES = range(144, 151)


class XidDescription(NamedTuple):
    severity: str
    meaning: str
    action: str


_DEBUG = "Debug the program, e.g. with compute-sanitizer. Suspect the GPU if other jobs hit it too."
_RESTART = "Restart the job. Test the GPU if it happens again."
_RESET = "Drain the GPU and reset it. Replace it if this comes back."
_RESET_SOON = "Reset the GPU once its jobs have ended."
_CHECK_LINKS = "Drain the node and reset its GPUs. Have the links inspected if this comes back."
_CHECK_SLOT = "Check the slot, riser and cables, then test the GPU."
_WATCH = "Nothing for now. Test the GPU if it keeps happening."

_CRITICAL = {
    46: ("The GPU timed out and stopped working", _RESET),
    48: ("Memory error that ECC could not correct", _RESET),
    62: ("A microcontroller on the GPU halted", _RESET),
    64: ("Bad memory could not be taken out of use", "Drain the GPU and have it replaced."),
    74: ("An NVLink failed", _CHECK_LINKS),
    79: (
        "The GPU vanished from the PCIe bus",
        "Drain and reboot the node. Check power, cooling and seating if this comes back.",
    ),
    95: ("A memory error spread to every process on the GPU", _RESET),
    109: ("A context switch timed out", _RESET),
    110: ("The GPU's hardware security check failed", "Undo hardware changes and power-cycle."),
    119: ("The GPU's firmware (GSP) did not answer in time", _RESET),
    120: ("The GPU's firmware (GSP) failed", _RESET),
    136: ("An NVLink could not be brought up", _CHECK_LINKS),
    140: ("Memory errors kept the driver from repairing memory", _RESET),
    143: ("The GPU failed to initialise", _RESET),
    151: ("The keys for confidential computing could not be renewed", "Restart the machine."),
    155: ("Software reported an NVLink error", _CHECK_LINKS),
    158: ("The GPU stalled with no way to recover", _RESET),
    167: ("A PCIe request timed out with no way to recover", _RESET),
    169: ("The GPU's security processor halted", _RESET),
    171: ("ECC could not correct an error in the main memory", _RESET),
    172: ("ECC could not correct an error in on-chip memory", _RESET),
    173: ("The link to the CPU (C2C) failed", "Drain the node and reboot it."),
}
_WARNING = {
    32: ("Commands were corrupted on their way to the GPU", _CHECK_SLOT),
    38: ("The driver's firmware reported an error", _RESTART),
    54: ("A power cable is not connected", "Check the board's power connectors."),
    61: ("A microcontroller on the GPU raised a warning", _WATCH),
    63: ("Bad memory is marked to be taken out of use", _RESET_SOON),
    78: ("A virtual GPU could not start", "Match the guest's driver to the host's."),
    80: ("Data reached the GPU with a wrong checksum", _CHECK_SLOT),
    92: ("ECC is correcting errors at a high rate", _WATCH),
    93: ("The board's settings store (InfoROM) is wearing out", _WATCH),
    94: ("A memory error hit one process and no other", f"Restart the job. {_RESET_SOON}"),
    121: ("Errors were corrected on the link to the CPU (C2C)", _WATCH),
    154: (
        "The driver asks for a recovery action",
        "See gpuvitals_recovery_action, and the XID that came just before.",
    ),
    156: ("A compute unit is marked to be taken out of use", _RESET_SOON),
    157: ("A bad compute unit has no spare", "Plan to replace the GPU."),
    159: ("A request failed on the link to the CPU", _RESTART),
    160: ("A memory channel is marked to be taken out of use", _RESET_SOON),
    161: ("A bad memory channel has no spare", "Plan to replace the GPU."),
    163: ("Power smoothing has switched itself off", "Check the GPU's cooling."),
    164: ("The power smoothing circuit is nearly worn out", "Plan to replace the GPU."),
    165: ("The power smoothing circuit is worn out", "Plan to replace the GPU."),
    **dict.fromkeys((166, 170), ("An encrypted NVLink reported an error", _RESTART)),
    168: ("The GPU has less memory than it should", _WATCH),
    175: ("The memory system reported an error", _WATCH),
    176: ("PCIe is correcting many errors", _CHECK_SLOT),
    # One code covers both fatal and harmless cases; only the log line's flags tell them apart.
    **dict.fromkeys(
        _NVLINK_CODES,
        ("An NVLink reported an error", "Read the kernel log line. If it says Fatal, reset."),
    ),
}
_APPLICATION = {
    8: ("Work on the GPU ran too long and was stopped", _RESTART),
    **dict.fromkeys((11, 25), ("A process sent the GPU invalid commands", _RESTART)),
    13: ("A kernel faulted, usually on a bad index or instruction", _DEBUG),
    31: ("A kernel touched memory that it does not own", _DEBUG),
    37: ("The driver's firmware reported an error that it can get over", _WATCH),
    43: ("A process was stopped after a fault of its own", _DEBUG),
    44: ("A fault while switching between contexts", _WATCH),
    45: (
        "The driver cleaned up after a process that was cut short",
        "Nothing, unless another XID came just before: then act on that one.",
    ),
    60: ("The video processor faulted", _RESTART),
    **dict.fromkeys((66, 67), ("The GPU refused an access by the driver", _WATCH)),
    69: ("The GPU refused an invalid command", _RESTART),
    108: ("A process used a bad address of another GPU", _DEBUG),
    137: ("A process made a forbidden access over NVLink", _DEBUG),
    141: ("A channel's fast path reported an error", _WATCH),
    **dict.fromkeys((152, 153), ("The deep learning accelerator (DLA) faulted", _WATCH)),
    174: ("The driver stopped a process quietly", _RESTART),
    162: ("Power smoothing is working again", "Nothing."),
    **dict.fromkeys((106, 107), ("A test message from the board's management bus", "Nothing.")),
    **dict.fromkeys(
        (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
        ("A memory copy faulted", _RESTART),
    ),
    **dict.fromkeys((47, 65, 73, 142), ("The video encoder faulted", _RESTART)),
    **dict.fromkeys((68, 83, 84, 88, 89, 96, 97, 98), ("The video decoder faulted", _RESTART)),
    **dict.fromkeys((82, *range(99, 106)), ("The JPEG decoder faulted", _RESTART)),
    **dict.fromkeys((86, 139), ("The optical flow engine faulted", _RESTART)),
}

CATALOGUE = {
    code: XidDescription(severity, *texts)
    for severity, codes in zip(SEVERITIES, (_CRITICAL, _WARNING, _APPLICATION), strict=True)
    for code, texts in codes.items()
}
_UNLISTED = XidDescription(
    "warning", "An error that gpuvitals does not know", "Look the code up in NVIDIA's XID catalog."
)
# What these codes mean once their line in the kernel log has given their severity.
_BY_LINE = {
    (code, severity): XidDescription(severity, meaning, action)
    for codes, severity, meaning, action in (
        (_NVLINK_CODES, "critical", "An NVLink had a fatal error", _CHECK_LINKS),
        (_NVLINK_CODES, "application", "An NVLink had an error that was not fatal", _WATCH),
        ([RECOVERY_ACTION_CHANGED], "critical", "The driver asks for a reset or a reboot", _RESET),
        ([RECOVERY_ACTION_CHANGED], "application", "The driver needs no recovery now", "Nothing."),
    )
    for code in codes
}
_WARNINGS_UNTIL_RESET = (63, 156, 160)

# A line may name a process, in at most 15 bytes. Both patterns are too long to be forged in those.
_NVLINK_FLAGS = re.compile(rb" (Fatal|Nonfatal) {1,8}XC\d{1,3} i\d{1,3} Link ")
_NEW_ACTION = re.compile(rb"action changed from 0x\w{1,8} \([^)]{0,64}\) to 0x([0-9a-f]{1,8}) ")


def describe(code: int, severity: str = "") -> XidDescription:
    """Takes the severity that `severity_in` found in the XID's line, if any."""
    return _BY_LINE.get((code, severity)) or CATALOGUE.get(code, _UNLISTED)


def severity_in(line: bytes, code: int) -> str:
    """Returns the severity that a kernel log line gives, or "" if it leaves that to the code."""
    if code in _NVLINK_CODES and (flags := _NVLINK_FLAGS.search(line)):
        return "critical" if flags[1] == b"Fatal" else "application"
    if code == RECOVERY_ACTION_CHANGED and (change := _NEW_ACTION.search(line)):
        action = int(change[1], 16)
        return "critical" if action in URGENT_ACTIONS else "warning" if action else "application"
    return ""


def words_for(code: int, severity: str) -> str:
    """Returns the end of a line in which `severity_in` finds this severity, for a replay."""
    if not severity:
        return ""
    if code == RECOVERY_ACTION_CHANGED:
        action = {"critical": 1, "warning": 3}.get(severity, 0)
        return f" action changed from 0x0 () to 0x{action} ()"
    return f" {'Fatal' if severity == 'critical' else 'Nonfatal'} XC0 i0 Link -1"


def lasts_until_reset(code: int, severity: str = "") -> bool:
    if code == RECOVERY_ACTION_CHANGED:  # The driver itself says for how long it asks.
        return False
    return describe(code, severity).severity == "critical" or code in _WARNINGS_UNTIL_RESET
