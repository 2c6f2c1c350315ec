"""The simulated node has ports, and tells what runs on each GPU."""

from gpuvitals.collectors import NodeCollector
from gpuvitals.collectors.scrape import Scraper
from gpuvitals.demo.assembly import demo_sampler
from gpuvitals.demo.job import JOB_ID
from gpuvitals.demo.node import IDLE_GPU
from gpuvitals.settings import Settings
from tests.support.exporter import Metrics


def test_a_gpu_is_named_with_its_watched_job_or_else_its_owner():
    with demo_sampler(Settings()) as sampler:
        sampler.wait_ready()
        snapshot = sampler.latest
    metrics = Metrics(Scraper(Settings(), [NodeCollector]).render(snapshot, False).decode())

    def workloads(gpu):
        return [s.labels["workload"] for s in metrics.select("gpuvitals_gpu_job_info", gpu=gpu)]

    assert workloads(0) == [f"job {JOB_ID}"]
    assert [name.partition("/")[2] for name in workloads(IDLE_GPU)] == ["notebook-0"]
    assert [[gpu.gpu for gpu in port.gpus] for port in snapshot.node.ports] == [
        [n] for n in range(8)
    ]
