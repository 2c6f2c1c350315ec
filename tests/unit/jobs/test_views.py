"""The metrics and the JSON of jobs."""

from dataclasses import replace

import jsonschema
import pytest
from msgspec import structs
from prometheus_client import CollectorRegistry, generate_latest

from gpuvitals.collectors.job import HISTOGRAMS, JobCollector
from gpuvitals.collectors.probe import ProbeCollector
from gpuvitals.collectors.rank import RankCollector
from gpuvitals.collectors.rank_memory import RankMemoryCollector
from gpuvitals.demo import job as demo
from gpuvitals.demo.node import SimulatedNode
from gpuvitals.demo.owners import SimulatedAttributor
from gpuvitals.devices.model import AVAILABLE, Driver
from gpuvitals.jobs.model import Training
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.json_api.job_records import TrainingJson
from gpuvitals.json_api.jobs import training_json
from gpuvitals.json_api.schema import schema_of
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from tests.support.exporter import Metrics
from tests.support.prometheus import promtool_complaints

COLLECTORS = (RankCollector, RankMemoryCollector, JobCollector, ProbeCollector)


def scrape(training):
    snapshot = Snapshot(0, False, Driver(AVAILABLE), training=training)
    registry = CollectorRegistry()
    for collector in COLLECTORS:
        registry.register(collector(lambda: snapshot))
    return Metrics(generate_latest(registry).decode())


def closed(schema):
    """The schema, with every key that it lists required and no other allowed."""
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    if properties := schema.get("properties"):
        schema["properties"] = {k: v if k == "owner" else closed(v) for k, v in properties.items()}
        schema |= {"additionalProperties": False, "required": list(properties)}
    return schema


@pytest.fixture(scope="module")
def simulated():
    settings = Settings()
    _, devices = SimulatedNode(settings).sample()
    monitor = demo.SimulatedJobMonitor(settings, SimulatedAttributor().owner_of)
    yield devices, monitor.sample(devices)
    monitor.close()


@pytest.fixture
def two_ranks(bench):
    ranks = [bench.rank(rank=rank, world_size=4) for rank in range(2)]
    ranks[0].step(loader_ms=2, all_reduce_ms=20, payload=10**6, times=30)
    ranks[1].step(loader_ms=40, all_reduce_ms=4, payload=10**6, times=10)
    return ranks


def test_a_summary_has_window_quantiles_and_totals(bench, two_ranks):
    metrics, name = scrape(bench.sample()), "gpuvitals_rank_dataloader_wait_seconds"
    quantiles = {s.labels["quantile"]: s.value for s in metrics.select(name, job_id="job", rank=1)}
    assert quantiles == pytest.approx({"0.5": 0.04, "0.9": 0.04, "0.99": 0.04}, rel=0.01)
    later = scrape(bench.sample(after=61))
    assert later.select(name) == []
    assert later.value(f"{name}_count", rank=1) == 10
    assert later.value(f"{name}_sum", rank=1) == pytest.approx(0.4)


def test_a_histogram_merges_the_ranks(bench, two_ranks):
    metrics, name = scrape(bench.sample()), "gpuvitals_job_collective_seconds"
    counts = {s.labels["le"]: s.value for s in metrics.select(f"{name}_bucket", op="all_reduce")}
    assert [counts[le] for le in ("0.0025", "0.005", "0.01", "0.025", "+Inf")] == [
        0,
        10,
        10,
        40,
        40,
    ]
    assert metrics.value(f"{name}_sum") == pytest.approx(0.64)
    assert all(len(h.bounds) < 16 and list(h.bounds) == sorted(h.bounds) for h in HISTOGRAMS)


def test_bus_bandwidth_is_that_of_nccl_tests(bench, two_ranks):
    metrics = scrape(bench.sample())
    labels = {"rank": 0, "op": "all_reduce", "backend": "gloo", "group": "0"}
    speed = metrics.value("gpuvitals_rank_bus_bandwidth_bytes_per_second", **labels)
    assert speed == pytest.approx(10**6 / 0.020 * 2 * 3 / 4)
    assert metrics.value("gpuvitals_rank_collective_bytes_total", **labels) == 30 * 10**6
    assert metrics.value("gpuvitals_rank_collectives_total", rank=0, group="0") == 30


def test_what_was_not_measured_has_no_series(bench):
    bench.rank().step()
    text = scrape(bench.sample()).text
    assert "gpuvitals_rank_step_seconds_count" in text
    assert not any(name in text for name in ("cuda_launch", "torch_memory", "bus_bandwidth"))


def test_a_failed_part_is_down_and_one_that_is_off_is_only_explained(bench):
    page = bench.rank().page
    page.set_part("steps", "on")
    page.set_part("launch", "off", "no CUDA")
    page.set_part("collectives", "failed", "no dispatcher")
    metrics = scrape(bench.sample())
    up = {s.labels["part"]: s.value for s in metrics.select("gpuvitals_rank_probe_up")}
    assert up == {"steps": 1, "collectives": 0}
    explained = metrics.select("gpuvitals_rank_probe_unavailable_info")
    assert [s.labels["reason"] for s in explained] == ["no CUDA", "no dispatcher"]


def test_hostile_names_stay_text(bench):
    bench.rank(job_id='a"} 1\nfake{x="\\\x1b[2J\ud800', backend="\n", host="\x07").step()
    training = bench.sample()
    metrics = scrape(training)
    assert metrics.value("gpuvitals_rank_up", job_id=training.jobs[0].job_id) == 1
    assert training.jobs[0].job_id.isprintable()
    assert promtool_complaints(metrics.text) == ""


def test_the_five_latencies_merge_every_job_on_the_node(bench, two_ranks):
    other = bench.rank(job_id="other", backend="nccl").step(loader_ms=9, all_reduce_ms=90, times=25)
    other.page.series("cuda_launch", method="cupti").record(5000)
    other.page.series("cuda_launch", method="cupti_graph").record(900_000)
    document = training_json(bench.sample())
    del document["jobs"]
    expected = {
        "cuda_latency_p50_us": 5,
        "cuda_latency_p99_us": 5,
        "nccl_allreduce_p50_ms": 20,
        "nccl_allreduce_p99_ms": 90,
        "dataloader_wait_p50_ms": 9,
    }
    assert {key: document.pop(key) for key in expected} == pytest.approx(expected, rel=0.01)
    assert document == {
        "cuda_latency_samples": 1,
        "cuda_latency_method": "cupti",
        "allreduce_samples": 65,
        "allreduce_backend": "gloo",
        "dataloader_wait_samples": 65,
    }


def test_with_no_job_the_five_latencies_are_still_floats():
    document = training_json(Training())
    assert [repr(value) for key, value in document.items() if "_p" in key] == ["0.0"] * 5
    assert document["allreduce_samples"] == 0


@pytest.mark.parametrize("signal", SIGNALS, ids=lambda signal: signal.key)
def test_each_signal_is_a_key_of_a_rank_and_null_when_absent(simulated, signal):
    (job,) = simulated[1].jobs
    rank = job.ranks[0]
    state = structs.replace(rank.state, signals={signal.key: 3.0})
    job = replace(job, ranks=(replace(rank, state=state),))
    (row,) = training_json(Training((job,)))["jobs"][0]["ranks"]
    assert repr(row[signal.key]) == ("3" if signal.scale == 1 else "3.0")
    assert {row[other.key] for other in SIGNALS if other is not signal} == {None}


def test_the_schema_describes_exactly_what_is_written(bench, two_ranks, simulated):
    two_ranks[1].finish(1, "ValueError")
    bench.rank(job_id="new")
    schema = closed(schema_of(TrainingJson))
    for training in (Training(), bench.sample(), bench.sample(after=100), simulated[1]):
        jsonschema.validate(training_json(training), schema)


def test_the_simulated_job_fills_every_family_at_its_first_sample(simulated):
    metrics = scrape(simulated[1])
    declared = {family.empty().name for collector in COLLECTORS for family in collector.declared}
    missing = declared - {family.name for family in metrics.families}
    assert missing == {"gpuvitals_rank_probe_unavailable_info", "gpuvitals_probe_pages_omitted"}
    assert promtool_complaints(metrics.text) == ""


def test_the_simulated_job_runs_in_the_simulated_processes_and_has_a_straggler(simulated):
    devices, training = simulated
    (job,) = training.jobs
    placed = [(rank.state.gpu_uuid, rank.state.pid) for rank in job.ranks]
    assert placed == [(gpu.uuid, gpu.processes[0].pid) for gpu in devices[: demo.RANKS]]
    verdict = job.view.verdict
    assert (verdict.state, verdict.ranks, verdict.cause) == ("straggler", (4,), "dataloader")
    assert verdict.location == ("/simulated/data.py", 88, "decode_image")
