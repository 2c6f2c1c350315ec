"""Each measure takes turns between the exporters, so that both meet the same machine."""

import random
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from benchmarks.process_tree import cpu_seconds, own_cpu_seconds, pss_mebibytes
from benchmarks.weight.exporters import AS_PROMETHEUS, REQUEST, Gpuvitals, count_series
from benchmarks.weight.nodes import GPUS

SCRAPE_INTERVAL = 15
_WARM_UP_SECONDS = 5
_DICE = random.Random(0)


@dataclass
class Result:
    starts: list = field(default_factory=list)
    new: list = field(default_factory=list)
    new_cpu: list = field(default_factory=list)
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
            "New snapshot, CPU (ms)": statistics.median(self.new_cpu) * 1e3,
            "New snapshot, gzip and OpenMetrics (ms)": statistics.median(self.compressed) * 1e3,
            "Repeated scrape, p50 (ms)": statistics.median(self.repeated) * 1e3,
            "Repeated scrape, p99 (ms)": statistics.quantiles(self.repeated, n=100)[98] * 1e3,
            "CPU (s per minute)": self.cpu_per_minute,
            "NVML calls for each GPU and second": self.nvml_calls,
            "Memory, PSS (MiB)": self.mebibytes,
            "Start to first good scrape (s)": statistics.median(self.starts),
        }


def measure(kinds_and_nodes, seconds, starts=5, repeats=500):
    """A Result for each exporter. Each has a node of its own, which counts its NVML calls."""
    results = [Result() for _ in kinds_and_nodes]
    for _ in range(1 + starts):
        for (kind, node), result in zip(kinds_and_nodes, results, strict=True):
            with kind(node) as exporter:
                exporter.scrape(AS_PROMETHEUS)
                result.starts.append(exporter.start_seconds)
    with ExitStack() as stack:
        running = [stack.enter_context(kind(node)) for kind, node in kinds_and_nodes]
        ours = [exporter for exporter in running if isinstance(exporter, Gpuvitals)]
        for exporter in ours:
            exporter.node.attach_websockets(exporter.port)
        pairs = list(zip(running, results, strict=True))
        time.sleep(_WARM_UP_SECONDS)
        _cpu_and_calls(pairs, seconds)
        for round_number in range(max(seconds // 2, 6)):
            _new_snapshot(pairs, compressed=round_number % 3 == 0)
        _repeated_scrapes(pairs, repeats)
        for exporter, result in pairs:
            result.mebibytes = pss_mebibytes(exporter.process.pid)
            del result.starts[0]  # It compiled the bytecode.
        for exporter in ours:
            exporter.node.check_seen(exporter.scrape()[1])
    return results


def _cpu_and_calls(pairs, seconds):
    def used(exporter):
        return cpu_seconds(exporter.process.pid), exporter.node.standin.call_count()

    before, began = [used(exporter) for exporter, _ in pairs], time.monotonic()
    for number in range(1, max(seconds // SCRAPE_INTERVAL, 1) + 1):
        for exporter, _ in pairs:
            exporter.scrape()
        time.sleep(max(began + number * SCRAPE_INTERVAL - time.monotonic(), 0))
    elapsed = time.monotonic() - began
    for (exporter, result), (cpu_before, calls_before) in zip(pairs, before, strict=True):
        cpu, calls = used(exporter)
        result.cpu_per_minute = (cpu - cpu_before) / elapsed * 60
        result.nvml_calls = (calls - calls_before) / elapsed / GPUS


def _new_snapshot(pairs, compressed):
    time.sleep(_DICE.uniform(1.05, 1.45))  # A fixed pause could fall into step with the sampler.
    for exporter, result in _DICE.sample(pairs, len(pairs)):  # The first after a pause is slower.
        before = own_cpu_seconds(exporter.process.pid)
        took, body = exporter.scrape(AS_PROMETHEUS if compressed else REQUEST)
        if compressed:
            result.compressed.append(took)
        else:
            result.new.append(took)
            result.new_cpu.append(own_cpu_seconds(exporter.process.pid) - before)
            result.series = count_series(body)


def _repeated_scrapes(pairs, rounds):
    """Our first scrape of each new snapshot is no repeat, so it is left out."""
    previous = {}
    for _ in range(rounds):
        for exporter, result in pairs:
            seconds, body = exporter.scrape()
            if body == previous.get(exporter) or not isinstance(exporter, Gpuvitals):
                result.repeated.append(seconds)
            previous[exporter] = body
