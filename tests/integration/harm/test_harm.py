"""Each job runs with and without the probe, and nothing but the probe's page may differ."""

import functools
from collections import Counter
from typing import NamedTuple

import pytest

from tests.integration.nccl.rigs import RIGS, start_rig
from tests.support.launching import Outcome, run_scenarios

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Batch(NamedTuple):
    """Jobs that share one launch, and so one import of torch for each rank."""

    ranks: int
    jobs: tuple[str, ...]


# The most important come first, since time on real GPUs is limited.
BATCHES = [
    Batch(2, ("deadlock", "memory", "prefetch", "ddp", "fsdp2", "tensor_parallel")),
    Batch(
        2,
        (
            *("pipeline_parallel", "ddp_deleted", "ddp_with_hook", "gloo_with_cuda_tensors"),
            *(f"seed_{seed}" for seed in range(6)),
        ),
    ),
    Batch(4, ("hsdp", "seed_6", "seed_7")),
]
JOBS = {job: batch for batch in BATCHES for job in batch.jobs}
CANARY = {"sync": {"module_load": 1}, "module": {"load": 1}, "stream": {"non_blocking": 1}}
# How soon a host fills a stream's queue and blocks depends on the load on this machine.
ENDLESS_QUEUE = 10**6
# Older torch reuses a collective's memory once the host happens to find it finished. Its peak and
# the allocator's waits then differ from run to run, with no probe too. Newer torch always has this.
REPEATABLE = {"TORCH_NCCL_AVOID_RECORD_STREAMS": "1"}
SMALL_TENSORS_BYTES = 2**17  # torch's own threads free a few of these at no fixed moment.
# The probe must not keep a hook's temporaries, so it has only the step's total wait for them.
WITHOUT_DURATIONS = {"ddp_with_hook"}


class Twins(NamedTuple):
    bare: Outcome
    probed: Outcome

    def values(self, key):
        """The bare job's and the probed job's, each by rank."""
        return [[result[key] for result in outcome.results] for outcome in self]


@pytest.fixture(scope="module", params=RIGS)
def run_twins(request, tmp_path_factory):
    rig = start_rig(request.param, tmp_path_factory.mktemp("gpus"), queue_depth=ENDLESS_QUEUE)

    @functools.cache
    def run_batch(batch):
        names = [f"{job}-{twin}" for job in batch.jobs for twin in Twins._fields]
        options = {"ranks": batch.ranks, "env": rig.job_env | REPEATABLE, "python": rig.python}
        return run_scenarios(
            "tests.integration.harm.twins", tmp_path_factory.mktemp("jobs"), *names, **options
        )

    return lambda job: Twins(*(run_batch(JOBS[job])[f"{job}-{twin}"] for twin in Twins._fields))


@pytest.mark.parametrize("job", JOBS)
def test_the_probe_times_the_job_and_changes_nothing_in_it(run_twins, job):
    twins = run_twins(job)

    for key in ("result", "peak_reserved", "next_streams"):
        bare, probed = twins.values(key)
        assert probed == bare, key
    bare, probed = twins.values("peak_allocated")
    assert probed == pytest.approx(bare, abs=SMALL_TENSORS_BYTES)
    for bare, probed in zip(*twins.values("log"), strict=True):
        for kind in bare or ():  # Only the emulator keeps a log.
            expected = Counter(bare[kind]) + Counter(CANARY.get(kind))
            assert probed[kind] == dict(expected), kind

    # A probe that had switched itself off would be harmless too.
    assert (len(twins.bare.pages), len(twins.probed.pages)) == (0, JOBS[job].ranks)
    assert twins.probed.warnings == []
    for page in twins.probed.pages:
        collectives = [series for series in page.all_series if series["kind"] == "collective"]
        assert page.failed_parts() == {}
        assert job in WITHOUT_DURATIONS or sum(series["count"] for series in collectives) >= 4
        assert sum(step["collective_time"] > 0 for step in page.timed_steps.values()) >= 2
