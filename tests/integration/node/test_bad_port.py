"""A real job on two nodes, whose own link is slowed and then cut while a port's sysfs says so."""

import itertools
import json
import subprocess
import sys

import pytest

from tests.support.exporter import GPUVITALS, Metrics, fetch, isolated_env
from tests.support.network import Network
from tests.support.sysfs import Machine
from tests.support.tools import ROOT, require_tool
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TRAIN = ROOT / "tests/integration/jobs/train.py"
FLAGS = ("--web.listen-address=:9477", "--sample.interval=250ms", "--job.hang-after=4s")
PATIENCE = 120


def start(network, rank, folder):
    """Starts one node's exporter and rank, and returns its two ports."""
    home = folder / f"node-{rank}"
    machine = Machine(home)
    ports = [machine.port(name) for name in ("mlx5_0", "mlx5_1")]
    node = network.nodes[rank]
    node.configure(f"address add 10.78.0.{rank + 1}/24 dev ib0", "link set ib0 up")
    env = {**isolated_env(home), "GPUVITALS_PATH_SYSFS": machine.sysfs}
    network.start(node, [*GPUVITALS, "serve", *FLAGS], env, home / "serve.log")
    env |= {"MASTER_ADDR": network.nodes[0].ip, "MASTER_PORT": 29500, "RANK": rank}
    env |= {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "ib0", "OMP_NUM_THREADS": 1}
    command = [*GPUVITALS, "run", "--no-serve", "--", sys.executable, TRAIN, folder, "env://"]
    network.start(node, command, env, home / "run.log")
    return ports


def test_the_verdict_names_the_port_that_counts_errors_and_then_the_one_that_is_down(tmp_path):
    with Network(2) as network:
        first, second = network.nodes
        # The job has a link of its own, as on InfiniBand, and the exporters talk over eth0.
        first.configure(f"link add name ib0 type veth peer name ib0 netns {second.pid}")
        ports = [start(network, rank, tmp_path) for rank in range(2)]
        errors = itertools.count(step=25)

        def says(state, cause, words=""):
            with first.entered():
                verdict = json.loads(fetch("http://127.0.0.1:9477/json"))["jobs"][0]["verdict"]
            assert (verdict["state"], verdict["cause"]) == (state, cause), verdict["summary"]
            assert words in verdict["summary"]
            return verdict

        def with_more_errors():
            ports[1][1].count(symbol_error=next(errors))
            return says("straggler", "network", ": mlx5_1 port 1 on node-b counted ")

        eventually(lambda: says("healthy", None), PATIENCE, interval=0.2)
        for node in network.nodes:
            with node.entered():
                limit = "qdisc add dev ib0 root tbf rate 48kbit burst 1600 latency 9s"
                subprocess.run([require_tool("tc"), *limit.split()], check=True)

        verdict = eventually(with_more_errors, PATIENCE, interval=0.2)
        assert verdict["summary"].endswith(" symbol_error")
        assert "mlx5_1 port 1 on node-b" in verdict["advice"]
        assert "mlx5_0" not in json.dumps(verdict)
        with second.entered():
            metrics = Metrics(fetch("http://127.0.0.1:9477/metrics").decode())
        assert metrics.value("gpuvitals_rdma_errors_total", device="mlx5_1", kind="symbol_error")

        ports[1][0].down()
        second.configure("link set ib0 down")
        down = ": mlx5_0 port 1 on node-b is down"
        eventually(lambda: says("hung", "network", down), PATIENCE, interval=0.2)
