"""What the exporter needs of the machine besides the driver."""

import errno
import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata

from gpuvitals import __version__
from gpuvitals.doctor.findings import Finding, broken, note, ok, warning
from gpuvitals.host.kernel_log import KernelLog
from gpuvitals.probe.formats.layout import SERIES_AT, WORD, page_folder
from gpuvitals.probe.page_space import shortfall
from gpuvitals.settings import Settings
from gpuvitals.workloads import kubelet
from gpuvitals.workloads.model import REMEDIES, SourceError
from gpuvitals.workloads.procfs import Procfs

_BINDINGS = ("nvidia-ml-py", "cuda-bindings")
_RANKS_TO_FIT = 8
_BYTES_TO_FIT = _RANKS_TO_FIT * SERIES_AT * WORD  # A page starts without its series.


def check_installation() -> Iterator[Finding]:
    machine = f"Python {platform.python_version()}, Linux {platform.release()} {platform.machine()}"
    yield ok("gpuvitals", f"{__version__}, {machine}")
    for name in _BINDINGS:
        try:
            yield ok(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield broken(name, "not installed", f"pip install {name}")


def check_host(settings: Settings) -> Iterator[Finding]:
    yield _pid_namespace(settings.procfs)
    yield _page_folder(settings.page_dir)
    if settings.page_dir is None:
        yield _other_containers(settings.procfs)
    yield _kubelet(settings.pod_resources)
    yield _kernel_log(settings.kmsg)


def _pid_namespace(procfs: str) -> Finding:
    if Procfs(procfs).shows_host_pids():
        return ok("pid namespace", "the host's, so GPU processes can be traced to their owners")
    return warning(
        "pid namespace",
        f"{procfs} is not the host's, so processes outside this container have no owner",
        "Use hostPID or --pid=host, or mount the host's /proc and name it in --path.procfs.",
    )


def _page_folder(chosen: str | None) -> Finding:
    """Tries what a probe does, without leaving a folder behind."""
    folder = nearest = os.path.abspath(chosen or page_folder({}))
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    remedy = (
        "Make room or mend the permissions, or set GPUVITALS_PAGE_DIR to another folder for both "
        "the job and the exporter. Until then, jobs started here run unwatched."
    )
    try:
        foreign = os.path.islink(nearest) or os.stat(nearest).st_uid != os.geteuid()
        if chosen is None and nearest == folder and foreign:
            return broken("page folder", f"{folder} belongs to another user", remedy)
        with tempfile.TemporaryFile(dir=nearest) as trial:
            if shortfall(trial.fileno(), folder, _BYTES_TO_FIT):
                raise OSError(errno.ENOSPC, "No space left to spare")
            os.posix_fallocate(trial.fileno(), 0, _BYTES_TO_FIT)
    except OSError as error:
        return broken("page folder", f"cannot write pages in {folder}: {error.strerror}", remedy)
    return ok("page folder", f"{folder} is writable, with room for {_RANKS_TO_FIT} ranks or more")


def _other_containers(procfs: str) -> Finding:
    subject = "jobs in containers"
    try:
        os.stat(f"{procfs}/1/root/")
    except OSError as error:
        return warning(
            subject,
            f"cannot look into other users' containers: {error.strerror}",
            "Run as root with the SYS_PTRACE capability. Your own jobs need neither.",
        )
    return ok(subject, f"their pages can be read through {procfs}")


def _kubelet(socket: str) -> Finding:
    try:
        os.stat(socket)
    except (FileNotFoundError, NotADirectoryError):
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            return note("kubelet", f"no socket at {socket}, which only Kubernetes nodes have")
        text = f"no socket at {socket}, so an idle GPU shows no pod"
        return warning("kubelet", text, "Mount its folder, as the chart's default profile does.")
    except OSError as error:
        return warning("kubelet", f"{socket}: {error.strerror}", REMEDIES["permission_denied"])
    try:
        grants = kubelet.list_grants(socket)
    except SourceError as error:
        level = warning if error.reason == "permission_denied" else broken
        return level("kubelet", f"{socket}: {error}", REMEDIES[error.reason])
    return ok("kubelet", f"answers at {socket}; GPU devices allocated: {len(grants)}")


def _kernel_log(path: str) -> Finding:
    log = KernelLog(path)
    xids = log.poll()
    log.close()
    if log.problem:
        return warning(
            "kernel log",
            f"cannot read {path} ({log.problem}), so XIDs 79, 119 and 120 may be missed",
            "Run as root with the SYSLOG capability; a container must be privileged.",
        )
    codes = ", ".join(map(str, sorted({xid.code for xid in xids}))) or "none"
    return ok("kernel log", f"{path} is readable; XIDs in it: {codes}")
