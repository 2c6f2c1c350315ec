"""The child that calls NVML, on threads, so that a stuck GPU holds up no other."""

import time

from gpuvitals.devices.link import MAIN_SLOT, Link
from gpuvitals.devices.nvml.board import BoardReader
from gpuvitals.devices.nvml.calls import CallError, DownError, Nvml
from gpuvitals.devices.nvml.crew import Crew
from gpuvitals.devices.nvml.messages import MAX_GPUS, Answer, Report, Versions
from gpuvitals.util.text import printable


class _Gpu:
    def __init__(self, link: Link, index: int, gpm: bool) -> None:
        self._reader = BoardReader(link, index, gpm)
        self.busy_since: float | None = None
        self.outcomes: list[Report | int | str] = []

    def read(self) -> None:
        try:
            self.outcomes.append(self._reader.read())
        except (CallError, DownError) as error:
            self.outcomes.append(error.code)
        except Exception as error:
            self.outcomes.append(f"{type(error).__name__}: {error}")
        self.busy_since = None


def serve(link: Link) -> None:
    nvml = Nvml(link.trail(MAIN_SLOT))
    gpus: dict[int, _Gpu] = {}
    crew = Crew()
    try:
        nvml.call("nvmlInit")
        link.send("versions", _versions(nvml))
        for only, skipped, patience, gpm in link.requests():
            count = min(nvml.call("nvmlDeviceGetCount"), MAX_GPUS)
            wanted = [i for i in range(count) if only in (None, i) and i not in skipped]
            for index in set(wanted) - gpus.keys():
                gpus[index] = _Gpu(link, index, gpm)
            link.send("answer", _sample(crew, count, {i: gpus[i] for i in wanted}, patience))
    except (CallError, DownError) as error:
        link.send("answer", error.code)


def _versions(nvml: Nvml) -> Versions:
    cuda = nvml.optional("nvmlSystemGetCudaDriverVersion")
    return {
        "version": printable(nvml.optional("nvmlSystemGetDriverVersion") or ""),
        "nvml_version": printable(nvml.optional("nvmlSystemGetNVMLVersion") or ""),
        "cuda_version": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
    }


def _sample(crew: Crew, count: int, gpus: dict[int, _Gpu], patience: float) -> Answer:
    free = [gpu for gpu in gpus.values() if gpu.busy_since is None]
    for gpu in free:
        gpu.busy_since = time.monotonic()
    crew.run([gpu.read for gpu in free], patience)
    answer = Answer(count=count, outcomes={}, busy_for={})
    for index, gpu in gpus.items():
        while gpu.outcomes:
            answer["outcomes"][index] = gpu.outcomes.pop(0)
        if (since := gpu.busy_since) is not None:
            answer["busy_for"][index] = time.monotonic() - since
    return answer
