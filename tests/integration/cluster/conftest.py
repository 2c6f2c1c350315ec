"""One image and one Kubernetes node, shared by every test in this folder."""

from pathlib import Path

import pytest
import yaml

from tests.integration.cluster import images
from tests.integration.cluster.discovery import discovering_prometheus
from tests.integration.cluster.node import Node
from tests.integration.cluster.podman import Podman
from tests.integration.cluster.release import Release
from tests.integration.cluster.sandbox import Sandbox, require_sandbox
from tests.support.standin import StandIn
from tests.support.tools import ROOT

FOLDER = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(FOLDER):
            for marker in (pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(900)):
                item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (node := getattr(item, "funcargs", {}).get("node")):
        report.sections.append(("The node", node.describe()))
    return report


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    require_sandbox()
    with images.Images(tmp_path_factory.mktemp("images")) as built:
        yield built


@pytest.fixture(scope="package")
def driver(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("cluster") / "driver", gpus=4)


@pytest.fixture(scope="package")
def sandbox(built, tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        yield sandbox


@pytest.fixture
def podman(sandbox, built, tmp_path):
    with Podman(sandbox, built, tmp_path / "container.log") as podman:
        yield podman


@pytest.fixture(scope="package")
def node(sandbox, built, driver):
    node = Node(sandbox)
    node.start(built.archives(), [gpu.uuid for gpu in driver.gpus])
    for name in ("gpuvitals", "variants", "research"):
        node.create_namespace(name, "privileged")
    return node


@pytest.fixture(scope="package")
def release(node, driver):
    """The chart with its default values."""
    return Release(node, driver, "gpuvitals", "gpuvitals").install().wait()


@pytest.fixture
def variant(node, driver):
    """Installs the chart with other values, out of Prometheus's sight, for one test."""
    installed = []

    def install(name, **values):
        installed.append(Release(node, driver, name, "variants", hostPort=False, **values))
        return installed[-1].install()

    yield install
    for release in installed:
        release.uninstall()


@pytest.fixture(scope="package")
def query(node, tmp_path_factory):
    """Asks a Prometheus that runs the shipped scrape configuration."""
    config = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-scrape.yml").read_text())
    [job] = config["scrape_configs"]
    with discovering_prometheus(node, tmp_path_factory.mktemp("prometheus"), job) as query:
        yield query
