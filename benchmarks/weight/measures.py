"""Each measure takes turns between the exporters, so that both meet the same machine."""

import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from benchmarks.process_tree import cpu_seconds, pss_mebibytes
from benchmarks.weight.exporters import AS_PROMETHEUS, REQUEST, count_series
from benchmarks.weight.nodes import GPUS

SCRAPE_INTERVAL = 15
_WARM_UP_SECONDS = 5
_COUNTED_SECONDS = 30  # All but the fixed readings are due within this time.
_DICE = random.Random(0)


@dataclass
class Result:
    starts: list = field(default_factory=list)
    new: list = field(default_factory=list)
    compressed: list = field(default_factory=list)
    repeated: list = field(default_factory=list)
    series: int = 0
    cpu_per_minute: float = 0
    mebibytes: float = 0
    nvml_calls: float = 0

    def figures(self):
        return {
            "Series": self.series,
            "New snapshot, p50 (ms)": statistics.median(self.new) * 1e3,
            "New snapshot, p50 per series (us)": statistics.median(self.new) / self.series * 1e6,
            "New snapshot, gzip and OpenMetrics (ms)": statistics.median(self.compressed) * 1e3,
            "Repeated scrape, p50 (ms)": statistics.median(self.repeated) * 1e3,
            "Repeated scrape, p99 (ms)": statistics.quantiles(self.repeated, n=100)[98] * 1e3,
            "CPU (s per minute)": self.cpu_per_minute,
            "NVML calls for each GPU and second": self.nvml_calls,
            "Memory, PSS (MiB)": self.mebibytes,
            "Start to first good scrape (s)": statistics.median(self.starts),
        }


def measure(kinds, node, seconds):
    """A Result for each kind of exporter. The first is ours."""
    results = [Result() for _ in kinds]
    for _ in range(5):
        for kind, result in zip(kinds, results, strict=True):
            with kind(node) as exporter:
                result.starts.append(exporter.start_seconds)
    for kind, result in zip(kinds, results, strict=True):
        result.nvml_calls = _nvml_calls(kind, node)
    with ExitStack() as stack:
        running = [stack.enter_context(kind(node)) for kind in kinds]
        node.attach_websockets(running[0].port)
        pairs = list(zip(running, results, strict=True))
        time.sleep(_WARM_UP_SECONDS)
        _cpu(pairs, seconds)
        for _ in range(max(seconds // 3, 5)):
            for result, took, _ in _new_snapshot(pairs, AS_PROMETHEUS):
                result.compressed.append(took)
            for result, took, body in _new_snapshot(pairs, REQUEST):
                result.new.append(took)
                result.series = count_series(body)
        _repeated_scrapes(pairs, rounds=1000)
        for exporter, result in pairs:
            result.mebibytes = pss_mebibytes(exporter.process.pid)
        node.check_seen(running[0].scrape()[1])
    return results


def _nvml_calls(kind, node):
    """The stand-in cannot tell who calls it, so here each exporter runs alone."""
    with kind(node):
        time.sleep(_WARM_UP_SECONDS)
        before, began = node.standin.call_count(), time.monotonic()
        time.sleep(_COUNTED_SECONDS)
        return (node.standin.call_count() - before) / (time.monotonic() - began) / GPUS


def _cpu(pairs, seconds):
    before = [cpu_seconds(exporter.process.pid) for exporter, _ in pairs]
    began = time.monotonic()
    for _ in range(max(seconds // SCRAPE_INTERVAL, 1)):
        for exporter, _ in pairs:
            exporter.scrape()
        time.sleep(SCRAPE_INTERVAL)
    minutes = (time.monotonic() - began) / 60
    for (exporter, result), used in zip(pairs, before, strict=True):
        result.cpu_per_minute = (cpu_seconds(exporter.process.pid) - used) / minutes


def _new_snapshot(pairs, request):
    time.sleep(_DICE.uniform(1.05, 1.45))  # A fixed pause could fall into step with the sampler.
    return [(result, *exporter.scrape(request)) for exporter, result in pairs]


def _repeated_scrapes(pairs, rounds):
    """Our first scrape of each new snapshot is no repeat, so that round is left out for all."""
    previous = None
    for _ in range(rounds):
        scrapes = [exporter.scrape() for exporter, _ in pairs]
        if scrapes[0][1] == previous:
            for (seconds, _), (_, result) in zip(scrapes, pairs, strict=True):
                result.repeated.append(seconds)
        previous = scrapes[0][1]
