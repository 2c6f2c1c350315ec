"""The nodes that are measured. Every GPU process is a real one."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.ranks import STEP_SECONDS, Job
from tests.support.exporter import WEBSOCKET_UPGRADE, Metrics, isolated_env
from tests.support.kubelet import Kubelet, pod
from tests.support.standin import StandIn
from tests.support.standin.boards import MIB, Mig, Process

GPUS = 8
_DRAIN = "import json, select, os, sys; fds = json.loads(sys.argv[1])\n" + (
    "while all(os.read(fd, 1 << 20) for fd in select.select(fds, [], [])[0]): pass"
)


@dataclass(frozen=True)
class Shape:
    processes: int = GPUS
    ranks: int = 0
    groups: int = 1
    step_seconds: float = STEP_SECONDS
    stride: int = 1
    mig_instances: int = 0
    websockets: int = 0
    kubelet: bool = False
    driver_delays: bool = False
    board: str = "h100-loaded"


SHAPES = {
    "plain": Shape(),
    "kubelet": Shape(kubelet=True),
    "ranks": Shape(ranks=8, stride=16),  # Real DDP jobs with such steps choose this stride.
    "all-timed": Shape(ranks=8),
    "delays": Shape(driver_delays=True),
    "idle": Shape(processes=0, board="h100"),
}


# With quicker steps, so many ranks would leave a small machine no CPU for the exporter.
CROWDED = Shape(ranks=256, groups=5, step_seconds=1)


def scaled(size):
    """1 is a usual node. At 10, every GPU has all the MIG instances that it can."""
    return Shape(64 * size, 8 * size, mig_instances=round(5.6 * size), websockets=10 * size)


class Node(ExitStack):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.folder = self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        libraries = self.enter_context(tempfile.TemporaryDirectory())
        self.standin = StandIn(libraries, GPUS, shape.board)
        self.flags = []
        self._reader = None
        uuids = [gpu.uuid for gpu in self.standin.gpus]
        pages = isolated_env(self.folder)["GPUVITALS_PAGE_DIR"]
        for number in range(shape.ranks // GPUS):
            job = Job(pages, f"job-{number}", uuids, shape.groups, shape.step_seconds, shape.stride)
            self.callback(job.finish)
        for gpu in range(GPUS):
            self._fill(gpu, instances=min(max(shape.mig_instances - 7 * gpu, 0), 7))
        if shape.kubelet:
            kubelet = self.enter_context(Kubelet())
            kubelet.answer(*(pod(f"pod-{n}", *uuids[n : n + 1]) for n in range(110)))
            self.flags.append(f"--path.pod-resources={kubelet.socket}")
        if shape.driver_delays:
            self.standin.fault("*", delay=0.001)
            self.standin.fault("nvmlDeviceGetPcieThroughput", delay=0.02)

    def attach_websockets(self, port):
        """Clients that read everything, from a process of their own."""
        clients = [
            self.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(self.shape.websockets)
        ]
        for client in clients:
            client.sendall(WEBSOCKET_UPGRADE)
            assert client.recv(12) == b"HTTP/1.1 101"
        if fds := [client.fileno() for client in clients]:
            command = [sys.executable, "-c", _DRAIN, json.dumps(fds)]
            self._reader = self._start(command, pass_fds=fds)

    def check_seen(self, scrape):
        """A load that the exporter does not see would cost it nothing."""
        metrics, shape = Metrics(scrape.decode()), self.shape
        assert len(metrics.select("gpuvitals_process_memory_bytes")) == shape.processes
        assert len(metrics.select("gpuvitals_rank_info")) == shape.ranks
        assert len(metrics.select("gpuvitals_mig_info")) == shape.mig_instances
        assert bool(metrics.value("gpuvitals_attribution_up", source="kubelet")) == shape.kubelet
        assert self._reader is None or self._reader.poll() is None, "a WebSocket was dropped"

    def _fill(self, gpu, instances):
        if instances:
            self.standin.set_mig(gpu, [Mig(7 + number) for number in range(instances)])
        processes = {}
        for number in range(self.shape.processes // GPUS):
            instance = 7 + number % instances if instances else -1
            pid = self._start(["sleep", "infinity"]).pid
            processes[pid] = Process(800 * MIB, sm=1, gpu_instance=instance)
        self.standin.set_processes(gpu, processes)

    def _start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process
