import pytest

from benchmarks.chaos.run import run
from tests.support.tools import require_tool


@pytest.mark.slow
def test_the_exporter_survives_a_short_chaos_run():
    require_tool("cc")

    watch, faults = run(seed=1, storms=3, storm_seconds=11)

    assert len(faults) == 13
    assert watch.clock_error > 3000
    assert {"lost", "hung", "crashed", "version_mismatch"} <= watch.reasons_seen
