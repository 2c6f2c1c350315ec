from contextlib import ExitStack, closing

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from gpuvitals.collectors import collector_classes
from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from tests.support.exporter import Exporter, Metrics
from tests.support.standin import StandIn
from tests.support.waiting import eventually

COLLECTORS = ("device", "process", "health", "links", "activity", "recent", "xid", "mig")


class SteppedNode:
    """A real node and worker that sample only when told, and wait for the whole sample."""

    def __init__(self, standin, **settings):
        self.settings = Settings(sample_interval=120, sample_timeout=120, **settings)
        self._node = LocalNode(self.settings, WorkerSpec(env=standin.env))
        self.close = self._node.close

    def sample(self, times=1):
        for _ in range(times):
            self.driver, self.devices = self._node.sample()
        return self.devices[0]

    def settle(self):
        """Samples until every rate has its second value."""
        eventually(lambda: "pending" not in self.sample().absent.values(), interval=0.03)
        return self

    def metrics(self):
        snapshot = Snapshot(0, False, self.driver, self.devices)
        registry = CollectorRegistry()
        for name in COLLECTORS:
            registry.register(collector_classes()[name](lambda: snapshot, self.settings))
        return Metrics(generate_latest(registry).decode())

    def scrape(self):
        self.sample()
        return self.metrics()


@pytest.fixture
def make_standin(tmp_path):
    return lambda board="h100", gpus=1, **more: StandIn(tmp_path / "driver", gpus, board, **more)


@pytest.fixture
def standin(make_standin):
    return make_standin()


@pytest.fixture
def kmsg(tmp_path):
    path = tmp_path / "kmsg"
    path.touch()
    return path


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stepped(stack, kmsg):
    def start(standin, **settings):
        node = stack.enter_context(closing(SteppedNode(standin, kmsg=str(kmsg), **settings)))
        node.sample()
        return node

    return start


@pytest.fixture
def serve(stack, kmsg):
    def start(standin, *args):
        quick = ("--sample.interval=100ms", "--cuda.memory=off", f"--path.kmsg={kmsg}")
        return stack.enter_context(Exporter(*quick, *args, env=standin.env))

    return start
