import json

import pytest

from tests.integration.cluster import images
from tests.integration.cluster.node import until
from tests.support.certificates import Authority, password_hash, write_yaml

LOCKED_DOWN = [
    "--read-only",
    "--read-only-tmpfs=false",
    "--cap-drop=all",
    "--security-opt=no-new-privileges",
]


@pytest.fixture
def container(podman):
    return lambda *arguments, options=(): podman.start([*LOCKED_DOWN, *options], arguments)


def listening_on(port):
    return f"--env=GPUVITALS_WEB_LISTEN_ADDRESS=:{port}"


def is_healthy(podman, name):
    return podman.run("healthcheck", "run", name) == ""


def test_it_adds_at_most_100_mb_to_its_base(built):
    added = (
        built.archive(images.EXPORTER).stat().st_size - built.archive(images.BASE).stat().st_size
    )
    print(f"the image adds {added / 1e6:.1f} MB")
    assert 0 < added <= 100e6


def test_it_asks_the_nvidia_runtime_for_every_gpu_and_both_libraries(podman):
    [image] = json.loads(podman.run("image", "inspect", images.EXPORTER))
    assert {
        "NVIDIA_VISIBLE_DEVICES=all",
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        "GPUVITALS_WEB_LISTEN_ADDRESS=:9477",
    } <= set(image["Config"]["Env"])


def test_it_serves_the_driver_as_non_root_and_stops_cleanly(podman, container, driver):
    driver.set(1, temperature=61)
    mounted = [f"--volume={driver.folder}:/driver", "--env=LD_LIBRARY_PATH=/driver"]
    name = container(options=[*mounted, listening_on(9501)])

    until(lambda: podman.scrape(9501).value("gpuvitals_temperature_celsius", gpu=1) == 61)
    assert podman.run("exec", name, "id", "-u") == "65532"
    until(lambda: is_healthy(podman, name))
    podman.run("stop", "--time=60", name)
    assert podman.run("inspect", "--format={{.State.ExitCode}}", name) == "0"


def test_it_is_healthy_without_a_driver(podman, container):
    name = container(options=[listening_on(9502)])
    until(lambda: podman.scrape(9502).value("gpuvitals_driver_up") == 0)
    until(lambda: is_healthy(podman, name))


def test_the_demo_runs_on_a_read_only_root(podman, container):
    container("demo", options=[listening_on(9503)])
    until(lambda: len(podman.scrape(9503).select("gpuvitals_gpu_info")) == 8)
    until(lambda: podman.scrape(9503).select("gpuvitals_rank_info"))


def test_it_can_listen_where_dcgm_exporter_did(podman, container):
    variables = ["--env=GPUVITALS_WEB_LISTEN_ADDRESS=", "--env=DCGM_EXPORTER_LISTEN=:9400"]
    name = container("serve", "--dcgm.compat=classic", options=variables)
    until(lambda: podman.scrape(9400).select("gpuvitals_build_info"))
    until(lambda: is_healthy(podman, name))


def test_the_health_check_fails_when_nothing_answers(podman, container):
    name = container("infinity", options=["--entrypoint=sleep", listening_on(9504)])
    with pytest.raises(AssertionError, match="unhealthy"):
        is_healthy(podman, name)


def test_the_health_check_works_with_tls_and_passwords(podman, container, tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server")
    tls = {"cert_file": "server.crt", "key_file": "server.key", "client_ca_file": "ca.crt"}
    settings = {
        "tls_server_config": tls | {"client_auth_type": "RequireAndVerifyClientCert"},
        "basic_auth_users": {"prometheus": password_hash("secret")},
    }
    write_yaml(tmp_path / "web.yml", settings)
    options = ["--user=0", f"--volume={tmp_path}:/config:ro", listening_on(9505)]
    name = container("serve", "--web.config.file=/config/web.yml", options=options)
    until(lambda: is_healthy(podman, name))
