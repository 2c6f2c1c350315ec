import pytest

from gpuvitals.settings import Settings
from gpuvitals.workloads.attribution import Attributor
from tests.support.host import Host
from tests.support.kubelet import Kubelet


@pytest.fixture(scope="module")
def running_kubelet():
    with Kubelet() as server:
        yield server


@pytest.fixture
def kubelet(running_kubelet):
    running_kubelet.answer()
    return running_kubelet


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def attributor(host, tmp_path):
    """Makes an Attributor that sees nothing but the fixtures."""
    made = []

    def make(**changes):
        settings = {
            "procfs": str(host.procfs),
            "pod_logs": str(host.pod_logs),
            "pod_resources": str(tmp_path / "no-kubelet.sock"),
            "sample_interval": 0.01,
        }
        made.append(Attributor(Settings(**settings | changes)))
        return made[-1]

    yield make
    for one in made:
        one.close()
