"""The unit under real systemd, in a container that has gpuvitals where the unit expects it."""

import json
import sys

import pytest

from tests.integration.cluster.example_job import TRAINING_ENV, TRAINING_MOUNTS, USER
from tests.integration.cluster.node import until
from tests.support.tools import ROOT

PORT = 9510


@pytest.fixture
def host(podman, driver, tmp_path):
    (defaults := tmp_path / "defaults").write_text(
        f"LD_LIBRARY_PATH=/driver\nGPUVITALS_WEB_LISTEN_ADDRESS=:{PORT}\n"
    )
    mounts = TRAINING_MOUNTS | {
        "/etc/systemd/system/gpuvitals.service": ROOT / "deploy/systemd/gpuvitals.service",
        "/etc/default/gpuvitals": defaults,
        "/driver": driver.folder,
    }
    options = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
    options += ["--user=0", "--systemd=always", "--entrypoint=/lib/systemd/systemd"]
    options.append("--cap-add=SYS_ADMIN,SYS_PTRACE,DAC_READ_SEARCH,SYSLOG")
    container = podman.start(options, ["--unit=gpuvitals.service"])
    yield container
    print(podman.run("exec", container, "journalctl", "--unit=gpuvitals"))


def test_the_hardened_service_sees_gpus_and_another_users_job(podman, host, driver):
    driver.set(1, temperature=58)
    until(lambda: podman.scrape(PORT).value("gpuvitals_temperature_celsius", gpu=1) == 58)
    pid = podman.run(
        "exec", host, "systemctl", "show", "--value", "--property=MainPID", "gpuvitals"
    )
    assert podman.run("exec", host, "stat", "--format=%u", f"/proc/{pid}") != "0"

    alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "RANK": "0", "WORLD_SIZE": "1"}
    options = [f"--env={name}={value}" for name, value in (TRAINING_ENV | alone).items()]
    job = ["gpuvitals", "run", "--no-serve", "--", sys.executable, "/job/train.py"]
    podman.run("exec", "--detach", f"--user={USER}", *options, host, *job)

    until(lambda: podman.scrape(PORT).value("gpuvitals_rank_step_seconds_count", rank=0))
    until(lambda: podman.scrape(PORT).select("gpuvitals_rank_info", user=USER))

    def reports():
        return podman.run("exec", host, "ls", "/var/lib/gpuvitals/reports/").split()

    def listed():
        url = f"--url=127.0.0.1:{PORT}"
        return json.loads(podman.run("exec", host, "gpuvitals", "report", "--json", url))

    before = until(reports)
    began = listed()["timeline"][0]
    podman.run("exec", host, "systemctl", "restart", "gpuvitals")
    until(lambda: podman.scrape(PORT).select("gpuvitals_rank_info", user=USER))
    assert reports() == before
    assert listed()["timeline"][0]["from_unix_ms"] == began["from_unix_ms"]
