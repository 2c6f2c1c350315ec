"""The child that calls NVML, on threads, so that a stuck GPU holds up no other."""

import time
from functools import partial

from gpuvitals.devices.channel import MAIN_SLOT, ParentChannel
from gpuvitals.devices.nvml.board import BoardReader
from gpuvitals.devices.nvml.calls import CallError, DownError, Nvml
from gpuvitals.devices.nvml.events import HandleNames
from gpuvitals.devices.nvml.messages import (
    MAX_GPUS,
    Answer,
    GpuReport,
    ReadOptions,
    Repeats,
    Versions,
)
from gpuvitals.devices.nvml.thread_pool import GpuThreadPool
from gpuvitals.util.text import printable


class _Gpu:
    def __init__(
        self, channel: ParentChannel, index: int, options: ReadOptions, names: HandleNames
    ) -> None:
        self._reader = BoardReader(channel, index, options, names)
        self.busy_since: float | None = None
        self.outcomes: list[GpuReport | int | str] = []

    def read(self, count: int) -> None:
        try:
            self.outcomes.append(self._reader.read(count))
        except (CallError, DownError) as error:
            self.outcomes.append(error.code)
        except Exception as error:
            self.outcomes.append(f"{type(error).__name__}: {error}")
        self.busy_since = None


def serve(channel: ParentChannel) -> None:
    nvml = Nvml(channel.call_slot(MAIN_SLOT))
    gpus: dict[int, _Gpu] = {}
    pool, names, repeats = GpuThreadPool(), HandleNames(), Repeats()
    try:
        nvml.call("nvmlInit")
        channel.send("versions", _versions(nvml))
        for only, skipped, max_wait, options in channel.requests():
            count = min(nvml.call("nvmlDeviceGetCount"), MAX_GPUS)
            wanted = [i for i in range(count) if only in (None, i) and i not in skipped]
            for index in set(wanted) - gpus.keys():
                gpus[index] = _Gpu(channel, index, options, names)
            answer = _sample(pool, count, {i: gpus[i] for i in wanted}, max_wait)
            for index, outcome in answer["outcomes"].items():
                if isinstance(outcome, dict):
                    repeats.leave_out(index, outcome)
            channel.send("answer", answer)
    except (CallError, DownError) as error:
        channel.send("answer", error.code)


def _versions(nvml: Nvml) -> Versions:
    cuda = nvml.optional("nvmlSystemGetCudaDriverVersion")
    return {
        "version": printable(nvml.optional("nvmlSystemGetDriverVersion") or ""),
        "nvml_version": printable(nvml.optional("nvmlSystemGetNVMLVersion") or ""),
        "cuda_version": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
    }


def _sample(pool: GpuThreadPool, count: int, gpus: dict[int, _Gpu], max_wait: float) -> Answer:
    free = [gpu for gpu in gpus.values() if gpu.busy_since is None]
    for gpu in free:
        gpu.busy_since = time.monotonic()
    pool.run([partial(gpu.read, count) for gpu in free], max_wait)
    answer = Answer(count=count, outcomes={}, busy_for={})
    for index, gpu in gpus.items():
        while gpu.outcomes:
            answer["outcomes"][index] = gpu.outcomes.pop(0)
        if (since := gpu.busy_since) is not None:
            answer["busy_for"][index] = time.monotonic() - since
    return answer
