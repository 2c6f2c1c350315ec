import pytest

from benchmarks.chaos.run import run
from tests.support.tools import require_root, require_tool


@pytest.mark.slow
def test_the_exporter_survives_a_short_chaos_run():
    require_tool("cc")
    require_root()

    watch, faults = run(seed=1, storms=3, storm_seconds=11)

    assert len(faults) == 16
    assert {"current", "released"} <= watch.jobs_seen
    assert "suspended" in watch.states_seen
    assert {0, 1} <= watch.report_health_seen
    assert watch.most_job_series > 10_000
    assert watch.clock_error > 3000
    assert {"lost", "hung", "crashed", "version_mismatch"} <= watch.reasons_seen
