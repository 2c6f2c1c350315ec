"""The capture file: JSON with the last outcome of each NVML call, by what it was asked about."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from gpuvitals.devices.capture.host import HostCapture, parse_host
from gpuvitals.util.errors import UsageError

FORMAT = "gpuvitals-capture"
VERSION = 1
MAX_BYTES = 8 * 2**20
MAX_XIDS = 1000  # For each GPU.
PCI_ADDRESS = re.compile(r"[0-9A-F]{8}:[0-9A-F]{2}:[0-9A-F]{2}\.0")

DRIVER = "driver"
FIRST_CALL = "nvmlInit()"
HANG, CRASH = "hang", "crash"
# These calls answer with text, and no other text is kept.
DESCRIPTIVE_CALLS = frozenset(
    {
        "nvmlDeviceGetName()",
        "nvmlDeviceGetVbiosVersion()",
        "nvmlSystemGetDriverVersion()",
        "nvmlSystemGetNVMLVersion()",
    }
)
UUID_CALL, SERIAL_CALL = "nvmlDeviceGetUUID()", "nvmlDeviceGetSerial()"
TEXT_CALLS = DESCRIPTIVE_CALLS | {UUID_CALL, SERIAL_CALL}

_MAX_DEPTH = 6
_SUBJECT = re.compile(r"driver|gpu[0-9]{1,3}(/(slot|instance)[0-9]{1,10})?")
_CALL = re.compile(r"\w{1,80}\((-?[0-9]{1,20}(, -?[0-9]{1,20}){0,7})?\)", re.ASCII)

Outcome = Mapping[str, Any]
"""One of {"answer": value}, {"error": NVML's code} and {"fault": HANG or CRASH}."""


class Capture(NamedTuple):
    calls: Mapping[str, Mapping[str, Outcome]]  # By subject ("gpu0"), then call ("nvmlX(1)").
    xids: Mapping[str, Sequence[int]]  # By PCI address, which a lost GPU still has.
    made_with: Mapping[str, str]
    # Where an XID's line in the kernel log gave its severity: by PCI address, then by code.
    xid_severities: Mapping[str, Mapping[str, str]] = {}
    host: HostCapture | None = None  # The first release captured none.


class _File(msgspec.Struct):
    """The entries of `xids` and `calls` are checked one by one, so that an error can name them."""

    format: str
    version: int
    made_with: Mapping[str, str] = {}
    xids: Mapping[str, Any] = {}
    xid_severities: Mapping[str, Any] = {}
    host: Any = None
    calls: Mapping[str, Any] = {}


_XidCode = Annotated[int, msgspec.Meta(ge=0, le=9999)]
_XidCodes = Annotated[list[_XidCode], msgspec.Meta(max_length=MAX_XIDS)]
_Severities = dict[str, Literal["critical", "warning", "application"]]
_NvmlError = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def gpu_subject(index: int) -> str:
    return f"gpu{index}"


def call_name(function: str, *numbers: int) -> str:
    return f"{function}({', '.join(map(str, numbers))})"


def dumps(capture: Capture) -> str:
    """One call on each line, so that a capture can be read, edited and compared."""

    def block(lines: Sequence[str], indent: str) -> str:
        return "{" + ",".join(f"\n{indent}  {line}" for line in lines) + f"\n{indent}}}"

    def members(values: Mapping[str, object]) -> list[str]:
        return [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]

    head = msgspec.structs.asdict(_File(FORMAT, VERSION, **capture._asdict()))
    if host := head.pop("host"):
        head["host"] = msgspec.to_builtins(host)
    if not capture.xid_severities:
        del head["xid_severities"]
    subjects = [
        f'"{subject}": {block(sorted(members(calls)), "    ")}'
        for subject, calls in sorted(head.pop("calls").items())
    ]
    return block([*members(head), f'"calls": {block(subjects, "  ")}'], "") + "\n"


def load(path: str) -> Capture:
    """Raises UsageError."""
    try:
        with open(path, "rb") as file:
            return parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UsageError(f"cannot read the capture {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def parse(data: bytes) -> Capture:
    """Raises ValueError with the cause. Takes UTF-8 and UTF-16, with or without a BOM."""
    document = _json(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("this is not the output of `gpuvitals capture`")
    version = document.get("version")
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"the capture has version {version!r:.20}, and this gpuvitals reads version {VERSION}"
        )
    try:
        file = msgspec.convert(document, _File)
    except msgspec.ValidationError as error:
        key = next(
            key for key in ("made_with", "xids", "xid_severities", "calls") if key in str(error)
        )
        holding = " that holds only text" if key == "made_with" else ""
        raise ValueError(f"{key} must be a JSON object{holding}") from None
    _check_entries(file)
    _check_xids(file)
    host = None if file.host is None else parse_host(file.host)
    return Capture(file.calls, file.xids, file.made_with, file.xid_severities, host)


def _check_entries(file: _File) -> None:
    for subject, outcomes in file.calls.items():
        if not _SUBJECT.fullmatch(subject):
            raise ValueError(f"calls names {subject!r:.100}, which is neither driver nor a GPU")
        if not isinstance(outcomes, dict):
            raise ValueError(f"{subject} must be a JSON object")
        for call, outcome in outcomes.items():
            if problem := _problem(call, outcome):
                raise ValueError(f"{subject}, {call:.100}: {problem}")
    if FIRST_CALL not in file.calls.get(DRIVER, {}):
        raise ValueError(f"the capture lacks the driver's answer to {FIRST_CALL}")


def _check_xids(file: _File) -> None:
    for address, severities in file.xid_severities.items():
        if not _fits(severities, _Severities):
            raise ValueError(f"xid_severities of {address!r:.100} must map codes to severities")
    for address, codes in file.xids.items():
        if not PCI_ADDRESS.fullmatch(address):
            raise ValueError(f"xids names {address!r:.100}, not an address like 00000000:3B:00.0")
        if not _fits(codes, _XidCodes):
            raise ValueError(f"the xids of {address} must be a list of at most {MAX_XIDS} codes")


def _json(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise ValueError(f"a capture is at most {MAX_BYTES // 2**20} MiB")
    if not data.strip():
        raise ValueError("the file is empty")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at line {error.lineno}: {error.msg}") from None
    except UnicodeDecodeError:
        raise ValueError("not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r:.100} is given twice")
        members[key] = value
    return members


def _problem(call: str, outcome: object) -> str | None:
    if not _CALL.fullmatch(call):
        return "a call is spelled like nvmlDeviceGetClockInfo(1)"
    match list(outcome.items()) if isinstance(outcome, dict) else None:
        case [("answer", value)] if call in TEXT_CALLS:
            return None if isinstance(value, str) else "the answer must be text"
        case [("answer", value)]:
            return None if _is_numeric(value, _MAX_DEPTH) else "the answer must be made of numbers"
        case [("error", code)]:
            return None if _fits(code, _NvmlError) else "the error must be an NVML code"
        case [("fault", fault)]:
            return None if fault in (HANG, CRASH) else f"the fault must be {HANG} or {CRASH}"
    return "expected exactly one of answer, error and fault"


def _fits(value: object, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return True


def _is_numeric(value: object, depth: int) -> bool:
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_numeric(part, depth - 1) for part in parts)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or (type(value) is int and -(2**63) <= value < 2**64)
