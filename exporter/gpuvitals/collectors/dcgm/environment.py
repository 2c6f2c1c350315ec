"""dcgm-exporter's environment variables."""

import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from gpuvitals.util.booleans import FALSE, parse_boolean
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

_FLAGS = {
    "DCGM_EXPORTER_LISTEN": "web.listen-address",
    "DCGM_EXPORTER_COLLECTORS": "dcgm.counters",
    "DCGM_EXPORTER_WEB_CONFIG_FILE": "web.config.file",
    "DCGM_POD_RESOURCES_KUBELET_SOCKET": "path.pod-resources",
    "DCGM_HPC_JOB_MAPPING_DIR": "dcgm.hpc-job-mapping-dir",
}
# These files are in dcgm-exporter's image, so the GPU Operator names them without mounting them.
_STOCK_COUNTERS = (
    "/etc/dcgm-exporter/default-counters.csv",
    "/etc/dcgm-exporter/dcp-metrics-included.csv",
)
_NOT_HONOURED = {
    "DCGM_EXPORTER_CONFIG_FILE": "its YAML file is not read",
    "DCGM_EXPORTER_CONFIGMAP_DATA": "mount the ConfigMap and name the file instead",
    "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS": "join with kube_pod_labels instead",
    "DCGM_EXPORTER_SYSTEMD_SOCKET": "socket activation is not supported",
    "DCGM_REMOTE_HOSTENGINE_INFO": "the local driver is read directly",
}
_DEFAULT_WINDOW_MS = 300_000
_DEVICES = re.compile(r"([fgi])(?::([0-9]{1,4}(?:-[0-9]{1,4})?(?:,[0-9]{1,4}(?:-[0-9]{1,4})?)*))?")


class Selection(NamedTuple):
    """Which boards and MIG instances get series."""

    flexible: bool = True  # A board's instances where it has any, else the board.
    boards: tuple[range, ...] = ()
    instances: bool = False


class Options(NamedTuple):
    hostname: str
    old_names: bool
    dashes_in_model: bool
    pods: bool
    pod_uid: bool
    every_sharer: bool
    claims: bool
    selection: Selection
    xid_window_ms: int
    clock_window_ms: int


def flag_defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """The text of our flags, by name, that its variables stand for."""
    flags = {flag: environ[name] for name, flag in _FLAGS.items() if environ.get(name)}
    if (path := flags.get("dcgm.counters")) in _STOCK_COUNTERS and not os.path.exists(path or ""):
        del flags["dcgm.counters"]
    if interval := _milliseconds(environ, "DCGM_EXPORTER_INTERVAL", 0):
        flags["sample.interval"] = f"{interval}ms"
    if _switch(environ, "DCGM_EXPORTER_DEBUG"):
        flags["log.level"] = "debug"
    if environ.get("DCGM_EXPORTER_LOG_FORMAT") == "json":
        flags["log.format"] = "json"
    return flags


def options(environ: Mapping[str, str]) -> Options:
    hostname = printable(environ.get("NODE_NAME") or socket.gethostname())
    window = _DEFAULT_WINDOW_MS
    return Options(
        hostname="" if _switch(environ, "DCGM_EXPORTER_NO_HOSTNAME") else hostname,
        old_names=_switch(environ, "DCGM_EXPORTER_USE_OLD_NAMESPACE"),
        dashes_in_model=_switch(environ, "DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME"),
        pods=_switch(environ, "DCGM_EXPORTER_KUBERNETES", default=True),
        pod_uid=_switch(environ, "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID"),
        every_sharer=_switch(environ, "KUBERNETES_VIRTUAL_GPUS"),
        claims=_switch(environ, "KUBERNETES_ENABLE_DRA"),
        selection=_selection(environ.get("DCGM_EXPORTER_DEVICES_STR", "").strip() or "f"),
        xid_window_ms=_milliseconds(environ, "DCGM_EXPORTER_XID_COUNT_WINDOW_SIZE", window),
        clock_window_ms=_milliseconds(
            environ, "DCGM_EXPORTER_CLOCK_EVENTS_COUNT_WINDOW_SIZE", window
        ),
    )


def not_honoured(environ: Mapping[str, str]) -> list[str]:
    """A warning for each setting that would otherwise be lost in silence."""
    warnings = [
        f"{name} is ignored: {why}"
        for name, why in _NOT_HONOURED.items()
        if environ.get(name, "").lower() not in ("", "none", *FALSE)
    ]
    if "i:" in environ.get("DCGM_EXPORTER_DEVICES_STR", ""):
        warnings.append("DCGM_EXPORTER_DEVICES_STR lists DCGM's own ids: every instance is shown")
    return warnings


def _switch(environ: Mapping[str, str], name: str, *, default: bool = False) -> bool:
    value = environ.get(name, "").strip().lower()
    try:
        return parse_boolean(value) if value else default
    except ValueError:
        raise UsageError(f"{name} must be true or false, not {printable(value)!r}") from None


def _milliseconds(environ: Mapping[str, str], name: str, default: int) -> int:
    value = environ.get(name, "").strip()
    if value and not re.fullmatch(r"[1-9][0-9]{0,11}", value):
        raise UsageError(f"{name} must be a number of milliseconds, not {printable(value)!r}")
    return int(value or default)


def _selection(text: str) -> Selection:
    selection = Selection(flexible=False)
    for part in text.split("+"):
        if not (match := _DEVICES.fullmatch(part)) or (match[1] == "f" and text != "f"):
            shown = printable(text)
            raise UsageError(
                f"DCGM_EXPORTER_DEVICES_STR must be like f, g:0,2-3 or i, not {shown!r}"
            )
        if match[1] == "f":
            return Selection()
        if match[1] == "i":
            selection = selection._replace(instances=True)
        else:
            spans = (span.split("-") for span in (match[2] or "0-9999").split(","))
            boards = tuple(range(int(span[0]), int(span[-1]) + 1) for span in spans)
            selection = selection._replace(boards=boards)
    return selection
