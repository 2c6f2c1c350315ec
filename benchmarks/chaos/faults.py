"""The faults. Each is a generator that does its harm, yields, and then undoes it."""

import gzip
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.ranks import Job
from gpuvitals.http.server.limits import MAX_CONNECTIONS
from gpuvitals.probe.formats import layout
from tests.support.exporter import GPUVITALS, WEBSOCKET_UPGRADE
from tests.support.kubelet import pod
from tests.support.released import COMMIT, released_source
from tests.support.standin.boards import MIB, Mig
from tests.support.tools import ROOT

CALLS = ("*", "nvmlDeviceGetPowerUsage", "nvmlDeviceGetComputeRunningProcesses", "cu*")


class WallClock:
    def __init__(self, folder):
        self._file = folder / "clock-shift"
        self._file.write_bytes(bytes(8))
        library, source = folder / "wall_clock.so", Path(__file__).with_name("wall_clock.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.env = {"LD_PRELOAD": str(library), "WALL_CLOCK_SHIFT": str(self._file)}

    def shift(self, seconds):
        with self._file.open("r+b") as file:
            file.write(seconds.to_bytes(8, "little", signed=True))


class SmallDisk:
    """A state folder on a small file system, which exists only in the exporter's namespace."""

    BYTES = 64 * MIB

    def __init__(self, folder):
        self.path = folder / "state"
        self.path.mkdir()
        mount = f'mount -t tmpfs -o size={self.BYTES} none "$0" && exec "$@"'
        unshare = "-m" if os.geteuid() == 0 else "-rm"
        self.program = ("unshare", unshare, "sh", "-c", mount, self.path, *GPUVITALS)


class ReleasedJob(Job):
    """A job whose pages are written by the released probe."""

    def __init__(self, source, folder, job_id, uuids):
        command = [sys.executable, source / "ranks.py", folder, job_id, *uuids]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pids = [int(self._process.stdout.readline()) for _ in uuids]

    @staticmethod
    def unpack(folder):
        """Puts the script beside the released package, so that it imports that one."""
        source, script = released_source(folder), f"{COMMIT}:benchmarks/ranks.py"
        text = subprocess.check_output(["git", "-C", ROOT, "show", script])
        (source / "ranks.py").write_bytes(text)
        return source


class FaultInjector:
    def __init__(self, random, standin, kubelet, clock, exporter, pages, disk):
        self.random, self.standin, self.kubelet = random, standin, kubelet
        self.clock, self.exporter, self.pages = clock, exporter, pages
        self._state = Path(f"/proc/{exporter.process.pid}/root{disk.path}")
        self._released = ReleasedJob.unpack(pages.parent / "released")
        self.driver_version = None  # Once it has been replaced.
        self.faults = [
            self.gpu_fails,
            self.gpu_hangs,
            self.gpu_crashes_the_library,
            self.gpu_falls_off,
            self.driver_is_replaced,
            self.mig_is_repartitioned,
            self.xids_are_logged,
            self.processes_come_and_go,
            self.pods_come_and_go,
            self.job_comes_and_goes,
            self.job_is_suspended,
            self.versions_are_mixed,
            self.state_folder_fills,
            self.worker_is_killed,
            self.wall_clock_steps,
            self.clients_stall,
        ]

    def _gpu(self):
        return self.random.randrange(len(self.standin.gpus))

    def _name(self):
        return f"{self.random.getrandbits(32):08x}"

    def _uuids(self):
        return [gpu.uuid for gpu in self.standin.gpus[:3]]

    def _fault(self, **how):
        call, gpu = self.random.choice(CALLS), self._gpu()
        self.standin.fault(call, gpu, **how)
        yield
        self.standin.clear_faults(call, gpu)

    def gpu_fails(self):
        return self._fault(error=self.random.choice([15, 16, 999]))

    def gpu_hangs(self):
        return self._fault(hang=self.random.choice([True, "forever"]))

    def gpu_crashes_the_library(self):
        return self._fault(crash=True)

    def gpu_falls_off(self):
        self.standin.remove(gpu := self._gpu())
        yield
        self.standin.restore(gpu)

    def driver_is_replaced(self):
        self.standin.fault("*", error=18)
        self.driver_version = f"590.{self.random.randrange(100)}.01"
        self.standin.set_driver_version(self.driver_version)
        self.standin.install()
        yield
        self.standin.clear_faults()

    def mig_is_repartitioned(self):
        instances = self.random.sample(range(1, 14), self.random.randint(1, 7))
        self.standin.set_mig(gpu := self._gpu(), [Mig(number) for number in instances])
        yield
        self.standin.set_mig(gpu, None)

    def xids_are_logged(self):
        self.standin.emit_xid(self._gpu(), self.random.choice([13, 31]))
        yield

    def processes_come_and_go(self):
        real = [subprocess.Popen(["sleep", "infinity"]) for _ in range(self.random.randint(1, 10))]
        unseen = self.random.sample(range(2**21, 2**22), self.random.randint(0, 30))
        pids = [process.pid for process in real] + unseen
        self.standin.set_processes(gpu := self._gpu(), dict.fromkeys(pids, 100 * MIB))
        yield
        for process in real:
            process.kill()
            process.wait()
        self.standin.set_processes(gpu, {})

    def pods_come_and_go(self):
        pods = [pod(self._name(), gpu.uuid) for gpu in self.standin.gpus]
        self.kubelet.answer(*pods, error=self.random.choice([None, None, "out of order"]))
        yield
        self.kubelet.answer()

    def job_comes_and_goes(self):
        job = Job(self.pages, f"current-{self._name()}", self._uuids())
        victim, how = job.pids[0], self.random.choice([signal.SIGCONT, signal.SIGSTOP])
        os.kill(victim, how)
        yield
        os.kill(victim, self.random.choice([signal.SIGCONT, signal.SIGKILL]))
        job.finish()

    def job_is_suspended(self):
        job = Job(self.pages, f"current-{self._name()}", self._uuids())
        for pid in job.pids:
            os.kill(pid, signal.SIGSTOP)
        yield
        how = self.random.choice([signal.SIGCONT, signal.SIGKILL])
        for pid in job.pids:
            os.kill(pid, how)
        job.finish()

    def versions_are_mixed(self):
        job = ReleasedJob(self._released, self.pages, f"released-{self._name()}", self._uuids())
        page = gzip.decompress((ROOT / "tests/unit/jobs/version-2.page.gz").read_bytes())
        newer = bytearray(page)
        memoryview(newer).cast("q")[layout.Header.VERSION] = layout.VERSION + 1
        files = {self.pages / f"{self._name()}.page": each for each in (page, newer)}
        files[self._state / "reports" / f"{self._name()}@0-0.json"] = b'{"report_version": 99}'
        for path, contents in files.items():
            with suppress(OSError):  # The state folder may be full, or not made yet.
                path.write_bytes(contents)
        yield
        job.finish()
        for path in files:
            path.unlink(missing_ok=True)

    def state_folder_fills(self):
        filler = self._state / self._name()
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            for _ in range(SmallDisk.BYTES // MIB + 1):
                file.write(bytes(MIB))
        job = Job(self.pages, f"current-{self._name()}", self._uuids()[:1])  # It needs a report.
        yield
        filler.unlink()
        job.finish()

    def worker_is_killed(self):
        how = self.random.choice([signal.SIGKILL, signal.SIGSTOP])
        for worker in psutil.Process(self.exporter.process.pid).children()[:1]:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(how)
        yield

    def wall_clock_steps(self):
        self.clock.shift(self.random.choice([-86400, -3600, -2, 2, 3600, 86400]))
        yield
        self.clock.shift(0)

    def clients_stall(self):
        scrapes = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 100
        crowd = [b"GET /met"] * self.random.choice([0, MAX_CONNECTIONS])
        clients = []
        for request in crowd + [b"", b"GET /met", scrapes, WEBSOCKET_UPGRADE] * 3:
            clients.append(socket.create_connection(("127.0.0.1", self.exporter.port)))
            clients[-1].sendall(request)
        yield
        for client in clients:
            client.close()
