"""A pod that comes up before the node's driver does."""

import yaml

from tests.integration.cluster.node import until
from tests.integration.cluster.release import PLATFORMS


def has_readings(release):
    return release.metrics().select("gpuvitals_power_watts")


def lacks_the_library(release):
    return release.metrics().select("gpuvitals_driver_unavailable_info", reason="library_not_found")


def test_a_pod_waits_and_says_why_and_then_gets_the_driver(node, variant, driver, tmp_path):
    for name in ("sys/bus", "sys/class", "sys/devices", "nothing"):
        (tmp_path / name).mkdir(parents=True)
    # A link is followed when a container is created, which is when NVIDIA's runtime looks too.
    (mounted := tmp_path / "mounted").symlink_to("nothing")
    early = variant(
        "early",
        hostPaths={"sysfs": str(tmp_path / "sys")},
        extraVolumes=[{"name": "driver", "hostPath": {"path": str(mounted)}}],
    ).wait()
    logs = ["-n", early.namespace, "logs", early.pod["metadata"]["name"]]
    until(lambda: "no NVIDIA kernel module" in node.kubectl(*logs))
    mounted.unlink()
    mounted.symlink_to(driver.folder)
    assert early.execute("ls", "/driver").stdout == ""
    assert lacks_the_library(early)
    assert early.restarts() == 0

    (tmp_path / "sys/bus/pci/drivers/nvidia").mkdir(parents=True)

    until(lambda: has_readings(early))
    until(lambda: early.restarts() == 1)
    ended = early.wait().pod["status"]["containerStatuses"][0]["lastState"]["terminated"]
    assert ended["exitCode"] == 75
    assert "to get a new one" in ended["message"]


def test_gkes_values_find_libraries_that_are_installed_later(variant, driver, tmp_path):
    values = yaml.safe_load((PLATFORMS / "gke.yaml").read_text())
    values |= {"gpuNodeLabels": [], "hostPaths": {"driver": str(tmp_path)}, "extraEnv": []}
    gke = variant("gke", **values).wait()
    until(lambda: lacks_the_library(gke))

    (tmp_path / "lib64").symlink_to("/driver")

    until(lambda: has_readings(gke))
