import pytest

from tests.support.standin import MIB, Mig, Process
from tests.support.waiting import eventually


def by_instance(scrape, name):
    samples = scrape.select(f"gpuvitals_mig_{name}")
    values = {int(sample.labels["gpu_instance"]): sample.value for sample in samples}
    assert len(values) == len(samples)
    return values


def test_seven_instances_leave_the_boards_power_counted_once(standin, stepped):
    standin.set(0, power_mw=300_000)
    standin.set_mig(0, [Mig(7 + n, memory_used=n * MIB) for n in range(7)])
    scrape = stepped(standin).metrics()
    assert [sample.value for sample in scrape.select("gpuvitals_power_watts")] == [300]
    assert by_instance(scrape, "memory_used_bytes") == {7 + n: n * MIB for n in range(7)}
    with_instance = {sample.name for sample in scrape.samples if "gpu_instance" in sample.labels}
    assert all(name.startswith("gpuvitals_mig_") for name in with_instance)


def test_compute_instances_of_one_gpu_instance_are_counted_once(make_standin, stepped):
    scrape = stepped(make_standin("h200-mig")).metrics()
    assert by_instance(scrape, "processes") == {2: 3, 3: 0, 9: 0, 10: 0}
    assert sum(by_instance(scrape, "memory_used_bytes").values()) == 16960 * MIB
    assert scrape.value("gpuvitals_mig_process_info", pid=12267, gpu_instance=2) == 1
    assert len(scrape.select("gpuvitals_mig_device_info", gpu_instance=2)) == 2


def test_each_instance_has_its_own_activity(standin, stepped):
    standin.set_mig(0, [Mig(1, gpm={"sm": 70}), Mig(2, gpm={"sm": 5})])
    node = stepped(standin)
    eventually(lambda: len(by_instance(node.scrape(), "sm_active_ratio")) == 2, interval=0.03)
    assert by_instance(node.metrics(), "sm_active_ratio") == {1: 0.7, 2: 0.05}


def test_repartitioning_replaces_the_series_and_frees_the_old_samples(standin, stepped):
    standin.set_mig(0, [Mig(1, "3g.40gb"), Mig(2, "3g.40gb")])
    node = stepped(standin)
    freed = standin.call_count("nvmlGpmSampleFree")
    uuids = standin.set_mig(0, [Mig(2, "2g.20gb"), Mig(5, "2g.20gb"), Mig(13, "1g.10gb+me")])

    found = [(each.gpu_instance, each.profile, *each.uuids) for each in node.sample().instances]
    profiles = ("2g.20gb", "2g.20gb", "1g.10gb+me")
    assert found == list(zip((2, 5, 13), profiles, uuids, strict=True))
    assert standin.call_count("nvmlGpmSampleFree") - freed == 4
    assert node.driver.restarts == 0


def test_switching_mig_on_and_off_changes_what_is_read_at_once(standin, stepped):
    node = stepped(standin)
    affected = {"gpu_utilization_pct", "row_remap_failed", "nvlink_links_up"}
    standin.set_mig(0, [Mig(1)])
    device = node.sample()
    assert (len(device.instances), affected & device.readings.keys()) == (1, set())
    assert device.health.state == "ok"
    standin.set_mig(0, None)
    device = node.sample()
    assert (device.instances, affected & device.readings.keys()) == ((), affected)


def test_a_stale_handle_costs_that_samples_instances_and_not_the_board(standin, stepped):
    standin.set_mig(0, [Mig(1)])
    node = stepped(standin)
    standin.fault("nvmlDeviceGetGpuInstanceId", error=2)
    device = node.sample()
    assert (device.instances, device.readings["power_watts"]) == ((), 68.57)
    assert "mig_instances" in device.absent
    standin.clear_faults()
    assert len(node.sample().instances) == 1


def test_instances_that_the_container_may_not_open_are_said_to_be_missing(standin, stepped):
    standin.set_mig(0, [Mig(1)])
    node = stepped(standin)
    standin.fault("nvmlDeviceGetMigDeviceHandleByIndex", error=4)
    device = node.sample()
    assert (device.instances, device.absent["mig_instances"]) == ((), "no_permission")
    standin.clear_faults()
    assert "mig_instances" not in node.sample().absent


def test_without_privilege_processes_come_from_the_instances(standin, stepped):
    standin.set_mig(0, [Mig(1), Mig(2)])
    standin.set_processes(0, {7: Process(MIB, gpu_instance=1), 8: Process(MIB, gpu_instance=2)})
    standin.set(0, mig_unprivileged=1)
    device = stepped(standin).devices[0]
    assert [(each.pid, each.gpu_instance) for each in device.processes] == [(7, 1), (8, 2)]
    assert device.absent["nvml_used_bytes"] == "no_permission"
    assert device.instances[0].readings["nvml_total_bytes"] == 9984 * MIB


@pytest.mark.slow
def test_a_running_exporter_follows_constant_repartitioning(standin, serve):
    standin.set_mig(0, [Mig(1), Mig(2)])
    exporter = serve(standin)
    for layout in ([3, 4, 5], [1], [], [6, 7]):
        standin.set_mig(0, [Mig(number) for number in layout])
        eventually(lambda wanted=layout: list(by_instance(exporter.metrics(), "info")) == wanted)
    assert [each["gpu_instance"] for each in exporter.json()["devices"][0]["mig_instances"]] == [
        6,
        7,
    ]
    assert len(standin.events("init")) == 1
