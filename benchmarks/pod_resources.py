"""What the chart's pod uses, as its cgroup counts it. The chart's requests come from this.

Run as root: python -m benchmarks.pod_resources
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from tests.integration.cluster import images
from tests.integration.cluster.example_job import ExampleJob
from tests.integration.cluster.node import Node, until
from tests.integration.cluster.release import Release
from tests.integration.cluster.sandbox import Sandbox
from tests.support.standin import StandIn

GPUS = 8
SCRAPE_INTERVAL = 15


def cgroup_file(release: Release, controller: str, name: str) -> str:
    container = release.pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    hierarchy = release.node.sandbox.path(f"/sys/fs/cgroup/{controller}")
    return next(hierarchy.glob(f"kubepods/*/*/{container}/{name}")).read_text()


def cpu_seconds(release: Release) -> float:
    return int(cgroup_file(release, "cpuacct", "cpuacct.usage")) / 1e9


def working_set_mib(release: Release) -> float:
    """As the kubelet defines it."""
    stat = dict(map(str.split, cgroup_file(release, "memory", "memory.stat").splitlines()))
    used = int(cgroup_file(release, "memory", "memory.usage_in_bytes"))
    return (used - int(stat["total_inactive_file"])) / 2**20


def measure(label: str, release: Release, scrapes: int) -> None:
    time.sleep(SCRAPE_INTERVAL)  # Start-up is not part of the steady state.
    started, cpu_before, memory = time.monotonic(), cpu_seconds(release), 0.0
    for _ in range(scrapes):
        release.get("/metrics")
        memory = max(memory, working_set_mib(release))
        time.sleep(SCRAPE_INTERVAL)
    millicores = 1000 * (cpu_seconds(release) - cpu_before) / (time.monotonic() - started)
    print(f"{label}: {millicores:.1f}m CPU, {memory:.0f} MiB (load {os.getloadavg()[0]:.1f})")


def measure_profiles(node: Node, driver: StandIn, folder: Path, scrapes: int) -> None:
    for namespace in ("gpuvitals", "research"):
        node.create_namespace(namespace, "privileged")
    release = Release(node, driver, "gpuvitals", "gpuvitals", readinessProbe={})
    measure("device-only", release.install(profile="device-only").wait(), scrapes)
    measure("full", release.install(profile="full").wait(), scrapes)
    ExampleJob(node, folder).start()
    until(lambda: len(release.metrics().select("gpuvitals_rank_info")) == 2)
    measure("full, with a job of two ranks", release, scrapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scrapes", type=int, default=4, help="how many to measure over")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("images", "sandbox"):
            (folder / name).mkdir()
        driver = StandIn(folder / "driver", gpus=GPUS)
        with images.Images(folder / "images") as built, Sandbox(folder / "sandbox") as sandbox:
            node = Node(sandbox)
            node.start(built.archives(), [gpu.uuid for gpu in driver.gpus])
            measure_profiles(node, driver, folder, args.scrapes)


if __name__ == "__main__":
    main()
