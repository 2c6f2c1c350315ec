from contextlib import closing

import pytest

from gpuvitals.workloads.attribution import Attributor
from tests.support.standin import MIB


@pytest.mark.parametrize(("namespace", "blind"), [(4026532999, True), (4026531836, False)])
def test_a_busy_gpu_with_no_visible_process_has_no_count(
    namespace, blind, make_standin, stepped, tmp_path
):
    (tmp_path / "proc/self/ns").mkdir(parents=True)
    (tmp_path / "proc/self/ns/pid").symlink_to(f"pid:[{namespace}]")
    standin = make_standin(gpus=4)
    standin.set(1, memory_used=500 * MIB)
    standin.set(2, utilization=90)
    standin.set(3, memory_used=500 * MIB)
    standin.set_processes(3, {7: 500 * MIB})
    node = stepped(standin, procfs=str(tmp_path / "proc"), pod_resources=str(tmp_path / "none"))

    scrape, unseen = node.metrics(), None if blind else 0
    counts = [scrape.value("gpuvitals_processes", gpu=gpu) for gpu in range(4)]
    assert counts == [0, unseen, unseen, 1]
    why = {"gpu": 1, "reading": "processes", "reason": "pid_namespace"}
    assert scrape.value("gpuvitals_reading_unavailable_info", **why) == (1 if blind else None)
    with closing(Attributor(node.settings)) as owners:
        assert owners.attribute(node.devices[:3]).sources["processes"].up != blind
