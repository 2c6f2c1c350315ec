"""What must hold in every scrape, and from one calm to the next."""

import gzip
import json
import time
from collections import Counter
from typing import NamedTuple

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from benchmarks.process_tree import pss_mebibytes, total
from tests.support.exporter import Metrics, fetch

SECONDS_TO_ANSWER = 1.0
# The age of a reading, as a client sees it, also holds the time to publish and scrape it.
DELIVERY_SECONDS = 0.5
_BEGAN_AT = time.monotonic()
OTHER_FORMATS_EVERY = 10  # Scrapes.
_AS_PROMETHEUS = {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"}


def clock_watts(moment):
    """A power that rises by a watt a second, so that a reading of it shows its own age."""
    return 100 + moment - _BEGAN_AT


class Usage(NamedTuple):
    mebibytes: float
    descriptors: int
    threads: int
    series: int


class Watch:
    def __init__(self, exporter, lifetime):
        self._exporter, self._lifetime = exporter, lifetime
        self._counters = {}
        self.scrapes = 0
        self.oldest = 0.0
        self.slowest = Counter()  # By the seconds that were allowed.
        self.most_job_series = 0
        self.states_seen, self.jobs_seen, self.report_health_seen = set(), set(), set()
        self.reasons_seen = set()
        self.clock_error = 0.0  # The furthest that the exporter's wall clock was from ours.

    def scrape(self):
        asked_at = time.monotonic()
        metrics = Metrics(self.get("/metrics").decode())
        self.scrapes += 1
        self._check_series(metrics)
        self.check_fresh(asked_at, (each.value for each in metrics.select("gpuvitals_power_watts")))
        states = [each.labels for each in metrics.select("gpuvitals_job_state") if each.value]
        self.states_seen |= {labels["state"] for labels in states}
        self.jobs_seen |= {labels["job_id"].partition("-")[0] for labels in states}
        self.report_health_seen.add(metrics.value("gpuvitals_reports_up"))
        unavailable = metrics.select("gpuvitals_source_unavailable_info")
        self.reasons_seen |= {sample.labels["reason"] for sample in unavailable}
        sampled_at = metrics.value("gpuvitals_last_sample_timestamp_seconds")
        self.clock_error = max(self.clock_error, abs(sampled_at - time.time()))
        if self.scrapes % OTHER_FORMATS_EVERY == 0:
            packed = self.get("/metrics", _AS_PROMETHEUS)
            assert list(text_string_to_metric_families(gzip.decompress(packed).decode()))
            assert json.loads(self.get("/json"))["devices"]
        return metrics

    def check_fresh(self, asked_at, powers):
        self.oldest = max([self.oldest, *(clock_watts(asked_at) - watts for watts in powers)])
        assert self.oldest <= self._lifetime + DELIVERY_SECONDS, f"{self.oldest:.2f} s stale"

    def get(self, path, headers=None, seconds=SECONDS_TO_ANSWER):
        asked_at = time.monotonic()
        body = fetch(self._exporter.url + path, headers)
        took = time.monotonic() - asked_at
        self.slowest[seconds] = max(self.slowest[seconds], took)
        assert took <= seconds, f"{path} took {took:.2f} s"
        return body

    def usage(self):
        pid = self._exporter.process.pid
        return Usage(
            round(pss_mebibytes(pid), 1),
            total(pid, lambda process: process.num_fds()),
            total(pid, lambda process: process.num_threads()),
            len(self.scrape().samples),
        )

    def _check_series(self, metrics):
        series = {identify(sample) for sample in metrics.samples}
        assert len(series) == len(metrics.samples), "a series is there twice"
        assert metrics.value("gpuvitals_duplicate_series") == 0
        assert not metrics.select("gpuvitals_sample_stage_failed_info"), self._exporter.log()
        assert all(sample.value for sample in metrics.select("gpuvitals_collector_success"))
        # A counter may start again only after a scrape in which it was absent.
        before, self._counters = self._counters, dict(counters(metrics))
        for key, value in self._counters.items():
            assert value >= before.get(key, 0), f"{key} fell from {before[key]} to {value}"


def identify(sample):
    return sample.name, *sorted(sample.labels.items())


def counters(metrics):
    for family in metrics.families:
        if family.type in ("counter", "summary", "histogram"):
            for sample in family.samples:
                if "quantile" not in sample.labels:
                    yield identify(sample), sample.value


def check_levelled_off(usages):
    """Compares the last calm with the first half of the run, in which caches fill."""
    early = Usage(*map(max, zip(*usages[: (len(usages) + 1) // 2], strict=True)))
    last = usages[-1]
    slack = 1.15 if len(usages) < 10 else 1.03  # In a short run they are still filling.
    assert last.mebibytes <= early.mebibytes * slack, f"memory grows: {usages}"
    assert last.descriptors <= early.descriptors + 2, f"descriptors leak: {usages}"
    assert last.threads <= early.threads + 1, f"threads leak: {usages}"
    assert last.series <= early.series * 1.1, f"series pile up: {usages}"
