"""The handle through which a test scripts the stand-in."""

import ctypes
import mmap
import re
import shutil
import uuid
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tests.support.standin import build, journal, layout
from tests.support.standin.boards import BOARDS, MIB, Process

_TEXTS = ("name", "uuid", "pci_bus_id", "serial", "vbios")
_PROCESS_LISTS = ("compute", "graphics", "mps")
_HANGS = {False: 0, True: 1, "forever": 2}
_ALL_ONES = -1


class Identity(NamedTuple):
    uuid: str
    pci_bus_id: str
    name: str


def _uuid(prefix, *place):
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, repr(place))}"


def _encoded(text):
    return text if isinstance(text, bytes) else (text or "").encode()


def _calls_matching(pattern):
    """`*` is every NVML call and `cu*` every CUDA call. A bare name covers all its versions."""
    pattern = "nvml*" if pattern == "*" else pattern
    slots = [
        slot
        for slot, name in enumerate(layout.CALLS)
        if fnmatchcase(name, pattern) or re.sub(r"(_v\d|V|WithFlags)$", "", name) == pattern
    ]
    if not slots:
        raise ValueError(f"the stand-in has no call {pattern!r}")
    return slots


def _rows(gpu):
    return range(layout.MAX_GPUS + 1) if gpu is None else [gpu + 1]


class StandIn:
    """A driver in `folder`. A `gpu` argument is always the index that the GPU started with.

    `missing` lists symbols (or glob patterns) that the libraries lack, as in an old driver.
    `libraries` says which of the two exist. `cuda_order` lists the GPUs by CUDA ordinal.
    """

    CONTEXT_BYTES = 500 * MIB

    def __init__(
        self,
        folder,
        gpus=8,
        board="h100",
        *,
        missing=(),
        libraries=("nvml", "cuda"),
        cuda_order=None,
    ):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {"LD_LIBRARY_PATH": str(self.folder)}
        self._log = self._shared_file("events.log", 0)
        with self._shared_file("state.bin", ctypes.sizeof(layout.State)).open("r+b") as file:
            self._state = layout.State.from_buffer(mmap.mmap(file.fileno(), 0))
        board = BOARDS[board]
        self._state.context_bytes = self.CONTEXT_BYTES
        self._state.cuda_version = board.cuda
        self.set_driver_version(board.driver)
        self.gpus = [self._add_gpu(gpu, board) for gpu in range(gpus)]
        self._state.gpu_count = gpus
        self.set_cuda_order(range(gpus) if cuda_order is None else cuda_order)
        self.install(libraries, missing)

    def _shared_file(self, name, size):
        path = self.folder / name
        with path.open("wb") as file:
            file.truncate(size)
        path.chmod(0o666)  # Some tests run the exporter as another user.
        return path

    def _add_gpu(self, gpu, board):
        bus = board.buses[gpu] if gpu < len(board.buses) else 0xD0 + gpu
        identity = Identity(_uuid("GPU", gpu), f"00000000:{bus:02X}:00.0", board.values["name"])
        values = self._state.gpus[gpu].values
        values[:] = [layout.UNSUPPORTED] * len(values)
        own = {"minor": gpu, "serial": f"165492300{gpu:04}"} | identity._asdict()
        self.set(gpu, **own | board.values)
        if board.mig:
            self.set_mig(gpu, board.mig)
        self.set_processes(gpu, board.processes)
        return identity

    def install(self, libraries=("nvml", "cuda"), missing=()):
        """Put libraries in the folder, as a driver installation or upgrade does."""
        hidden = tuple(
            name for name in layout.CALLS if any(fnmatchcase(name, glob) for glob in missing)
        )
        for kind in libraries:
            incoming = self.folder / "incoming"
            shutil.copy(build.library(kind, hidden), incoming)
            incoming.replace(self.folder / build.SONAMES[kind])

    def set(self, gpu, **values):
        """Script readings in NVML's units. Free memory follows the other sizes unless given."""
        target = self._state.gpus[gpu]
        for name, value in values.items():
            if name in _TEXTS:
                setattr(target, name, _encoded(value))
            else:
                target.values[layout.VALUES[name]] = layout.UNSUPPORTED if value is None else value
        sizes = ("memory_total", "memory_reserved", "memory_used")
        if "memory_free" not in values and values.keys() & sizes:
            total, reserved, used = (target.values[layout.VALUES[name]] for name in sizes)
            self.set(gpu, memory_free=total - reserved - used)

    def set_processes(self, gpu, processes):
        """Take `{pid: bytes or None or Process}`, or such pairs. `memory_used` is left alone."""
        pairs = list(processes.items() if isinstance(processes, dict) else processes)
        target = self._state.gpus[gpu]
        target.process_count = min(target.process_count, len(pairs))
        for slot, (pid, process) in enumerate(pairs):
            process = process if isinstance(process, Process) else Process(process)
            target.processes[slot] = layout.Process(
                pid,
                _ALL_ONES if process.memory is None else process.memory,
                _PROCESS_LISTS.index(process.kind),
                process.gpu_instance,
                _ALL_ONES if process.gpu_instance == _ALL_ONES else process.compute_instance,
                process.sm,
            )
        target.process_count = len(pairs)

    def set_gpm(self, gpu, **metrics):
        """Script GPM metrics (see `layout.GPM_METRICS`) in percent or MiB/s."""
        for name, value in metrics.items():
            self._state.gpus[gpu].gpm[layout.GPM_METRICS[name]] = value

    def set_mig(self, gpu, devices):
        """Repartition, which makes older MIG handles stale; None ends MIG mode. Returns UUIDs."""
        target = self._state.gpus[gpu]
        target.mig_count = 0
        target.mig_generation += 1
        uuids = []
        for slot, mig in enumerate(devices or ()):
            uuids.append(_uuid("MIG", gpu, mig.gpu_instance, mig.compute_instance, mig.profile))
            compute_slices, slices = re.match(r"(?:(\d)c\.)?(\d)g", mig.profile).groups()
            target.mig[slot] = layout.MigDevice(
                uuids[-1].encode(),
                target.name + f" MIG {mig.profile}".encode(),
                mig.gpu_instance,
                mig.compute_instance,
                int(slices),
                int(compute_slices or slices),
                mig.memory_total,
                mig.memory_used,
            )
            for name, value in mig.gpm.items():
                target.mig[slot].gpm[layout.GPM_METRICS[name]] = value
        target.mig_count = len(uuids)
        self.set(gpu, mig_mode=int(devices is not None))
        return uuids

    def set_link_errors(self, gpu, link, **counts):
        """Script one link's counters, by their names in `layout.FIELDS`, on top of `set`'s."""
        for name, count in counts.items():
            self._state.gpus[gpu].link_counts[link][layout.FIELDS[name]] = count

    def reset(self, gpu):
        """Do what a GPU reset does to the readings: volatile counters and pending repairs go."""
        target = self._state.gpus[gpu]
        cleared = "energy_mj ecc_corrected ecc_uncorrected recovery_action row_remap_pending"
        for name in (*cleared.split(), "channel_repair_pending", "tpc_repair_pending"):
            if target.values[layout.VALUES[name]] != layout.UNSUPPORTED:
                self.set(gpu, **{name: 0})
        ctypes.memset(target.link_counts, 0, ctypes.sizeof(target.link_counts))

    def emit_xid(self, gpu, code, gpu_instance=_ALL_ONES, to=None):
        """Deliver an XID to the event sets that exist now for `gpu`, or for the GPUs in `to`."""
        receivers = sum(1 << each for each in to or [gpu])
        slot = self._state.xid_count % layout.XID_RING
        self._state.xids[slot] = layout.Xid(gpu, code, gpu_instance, receivers)
        self._state.xid_count += 1

    def set_driver_version(self, version):
        self._state.driver_version = _encoded(version)

    def set_cuda_order(self, order):
        """GPUs left out are hidden from CUDA. A process reads the order in its `cuInit`."""
        order = list(order)
        self._state.cuda_order[:] = order + [_ALL_ONES] * (layout.MAX_GPUS - len(order))

    def set_process_record_size(self, size):
        """Write process lists with this stride (16 or 32 are wrong; 0 restores the right one)."""
        self._state.process_record_size = size

    def remove(self, gpu):
        """The device count shrinks, later GPUs are renumbered, and old handles say "lost"."""
        self._state.gpus[gpu].removed = True

    def restore(self, gpu):
        self._state.gpus[gpu].removed = False

    def fault(self, call="*", gpu=None, *, error=0, hang=False, crash=False, delay=0.0):
        """Make calls return `error`, crash the process, sleep `delay` seconds first, or hang.

        Clearing the fault releases a call hung with `hang=True`, but not with `hang="forever"`.
        """
        fault = layout.Fault(error, _HANGS[hang], crash, round(delay * 1e6))
        slots = _calls_matching(call)
        for row in _rows(gpu):
            for slot in slots:
                self._state.faults[row][slot] = fault

    def clear_faults(self, call=None, gpu=None):
        for pattern in ("nvml*", "cu*") if call is None else (call,):
            self.fault(pattern, gpu)

    def call_count(self, call="*", gpu=None):
        slots = _calls_matching(call)
        return sum(self._state.counts[row][slot] for row in _rows(gpu) for slot in slots)

    def events(self, kind=None):
        """The log, as `(pid, kind, gpu, call)`.

        Kinds: init, shutdown, handle (once per session and GPU), cuda_init, context, context_end,
        context_refused, hang, resume and crash.
        """
        return [event for event in journal.read_events(self._log) if kind in (None, event.kind)]

    def open_sessions(self):
        """The pid behind each NVML initialisation that is still open."""
        return [event.pid for event in journal.still_open(self.events(), "init", "shutdown")]

    def open_contexts(self):
        """`(pid, gpu)` for each CUDA context that still exists."""
        contexts = journal.still_open(self.events(), "context", "context_end")
        return [(event.pid, event.gpu) for event in contexts]

    def hung_calls(self):
        """The events of the calls that are blocked now."""
        return journal.still_open(self.events(), "hang", "resume")

    def try_reset(self):
        """Whether a GPU reset would be allowed: only while nothing holds the driver open."""
        cuda_users = journal.still_open(self.events(), "cuda_init", None)
        return not self.open_sessions() and not cuda_users
