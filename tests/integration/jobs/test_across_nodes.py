"""Real jobs whose nodes are network namespaces, under each method of rendezvous."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA
from tests.support.certificates import Authority, password_hash, write_yaml
from tests.support.exporter import GPUVITALS, Metrics, fetch, isolated_env
from tests.support.network import Network
from tests.support.prometheus import Prometheus, promtool_complaints
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TRAIN = Path(__file__).with_name("train.py")
EVERYWHERE = "--web.listen-address=:9477"
QUICK = ("--sample.interval=250ms", "--job.hang-after=4s")
PATIENCE = 150


class Cluster(Network):
    def __init__(self, folder, nodes):
        super().__init__(nodes)
        self.folder = folder
        self.job_id = None

    def gpuvitals(self, index, command, *args, **env):
        home = self.folder / f"node-{index}"
        home.mkdir(exist_ok=True)
        env = {**isolated_env(home), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1, **env}
        words = [*GPUVITALS, command, *args]
        return self.start(self.nodes[index], words, env, home / f"{command}.log")

    def train(self, method, *place):
        return ["--", sys.executable, TRAIN, self.folder, method, *place]

    def get(self, index, path):
        with self.nodes[index].entered():
            return fetch(f"http://127.0.0.1:9477{path}").decode()

    def local(self, index):
        return json.loads(self.get(index, "/json"))["jobs"][0]

    def whole(self, index):
        return json.loads(self.get(index, f"/jobs/{self.local(index)['job_id']}"))

    def says(self, index, state, ranks=(), cause=None):
        def check():
            job = self.whole(index)
            verdict = job["verdict"]
            said = (verdict["state"], verdict["ranks"], verdict["cause"])
            assert said == (state, list(ranks), cause), verdict["summary"]
            return job

        return eventually(check, PATIENCE, interval=0.2)

    def why(self, node, *args):
        with node.entered():
            return subprocess.run([*GPUVITALS, "why", *args], capture_output=True, text=True)


@pytest.fixture(scope="class")
def three_nodes(tmp_path_factory):
    """A job that meets by environment variables, and an exporter on each node."""
    with Cluster(tmp_path_factory.mktemp("env"), 3) as cluster:
        cluster.exporters = []
        for rank in range(3):
            flags = (EVERYWHERE, "--web.enable-sd", *QUICK)
            cluster.exporters.append(cluster.gpuvitals(rank, "serve", *flags))
            cluster.gpuvitals(
                *(rank, "run", "--no-serve", *cluster.train("env://")),
                MASTER_ADDR=cluster.nodes[0].ip,
                MASTER_PORT=29500,
                RANK=rank,
                WORLD_SIZE=3,
                SLURM_JOB_ID=4711,
            )
        cluster.says(0, "healthy")
        yield cluster


class TestByEnvironment:
    """These share one job, which the last of them kills."""

    def test_every_node_has_the_same_job_with_all_its_ranks(self, three_nodes):
        jobs = [three_nodes.says(index, "healthy") for index in range(3)]
        assert len({job["job_id"] for job in jobs}) == 1
        assert jobs[0]["job_id"].startswith("slurm-4711-")
        for job in jobs:
            jsonschema.validate(job, SNAPSHOT_SCHEMA["properties"]["jobs"]["items"])
            assert [rank["host"] for rank in job["ranks"]] == ["node-a", "node-b", "node-c"]
            assert job["step"]["samples"] == sum(rank["step"]["samples"] for rank in job["ranks"])
            assert job["missing"] == []

    def test_prometheus_finds_every_node_from_one(self, three_nodes, tmp_path):
        discovery = {"url": "http://10.77.0.2:9477/sd", "refresh_interval": "1s"}
        config = {"scrape_configs": [{"job_name": "gpus", "http_sd_configs": [discovery]}]}
        with three_nodes.outside.entered(), Prometheus(tmp_path, config=config) as prometheus:

            def ranks():
                found = prometheus.query("gpuvitals_rank_lateness_seconds")
                return {(labels["instance"], labels["rank"]) for labels, _ in found}

            expected = {(f"10.77.0.{rank + 1}:9477", str(rank)) for rank in range(3)}
            eventually(lambda: ranks() == expected, PATIENCE)
            states = 'gpuvitals_job_state{state="healthy"}'
            eventually(
                lambda: [s["instance"] for s, _ in prometheus.query(states)] == ["10.77.0.1:9477"]
            )

    def test_a_slow_loader_on_another_node_is_named_in_one_line(self, three_nodes):
        fault = three_nodes.folder / "slow-loader-2"
        fault.touch()
        try:
            three_nodes.says(1, "straggler", [2], "dataloader")
            first_line = three_nodes.why(three_nodes.nodes[1]).stdout.splitlines()[0]
            assert first_line.startswith("rank 2 (node-c) is ")
            assert first_line.endswith(" ms late each step: waiting for its DataLoader")

            def place():
                location = three_nodes.whole(1)["verdict"]["location"] or {}
                return location.get("file"), location.get("function")

            eventually(lambda: place() == (str(TRAIN), "__iter__"), PATIENCE, interval=0.2)
            scrape = three_nodes.get(0, "/metrics")
            culprit = {"rank": 2, "cause": "dataloader", "node": "node-c"}
            assert Metrics(scrape).value("gpuvitals_job_culprit_info", **culprit) == 1
            assert promtool_complaints(scrape) == ""

            def on_its_node(name):
                return Metrics(three_nodes.get(2, "/metrics")).value(name) or 0

            eventually(lambda: on_its_node("gpuvitals_rank_lateness_seconds") > 0.15)
            eventually(lambda: on_its_node("gpuvitals_job_lost_gpu_seconds_total") > 0)
        finally:
            fault.unlink()

    def test_rank_0_is_diagnosed_when_frozen_with_the_store(self, three_nodes):
        pid = three_nodes.local(0)["ranks"][0]["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            job = three_nodes.says(2, "hung", [0], "stopped")
            assert "rank 0 (node-a) is stopped" in job["verdict"]["summary"]
        finally:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: three_nodes.local(0)["verdict"]["state"] != "hung")
        # A rank that dies before the job has moved again has ended during this hang.
        stood_at = max(rank["steps"] for rank in job["ranks"])
        eventually(lambda: min(r["steps"] for r in three_nodes.whole(0)["ranks"]) > stood_at + 40)

    def test_rank_0_is_diagnosed_when_killed_and_after_its_exporter_goes(self, three_nodes):
        os.kill(three_nodes.local(0)["ranks"][0]["pid"], signal.SIGKILL)
        three_nodes.says(2, "failed", [0], "exited")
        eventually(lambda: three_nodes.local(1)["verdict"]["ranks"] == [0])
        three_nodes.exporters[0].kill()

        def culprits():
            return Metrics(three_nodes.get(1, "/metrics")).select("gpuvitals_job_culprit_info")

        assert [sample.labels["rank"] for sample in eventually(culprits)] == ["0"]
        job = three_nodes.says(2, "failed", [0], "exited")
        assert [(gap["ranks"], gap["address"]) for gap in job["missing"]] == [
            ([0], "10.77.0.1:9477")
        ]


def test_by_tcp_with_tls_and_a_password_a_stuck_rank_is_shown_with_its_stack(tmp_path):
    authority = Authority(tmp_path)
    server = authority.issue("server", "10.77.0.1", "10.77.0.2")
    web = {
        "tls_server_config": server._asdict(),
        "basic_auth_users": {"peer": password_hash("secret")},
    }
    client = {
        "tls_config": {"ca_file": authority.ca_file},
        "basic_auth": {"username": "peer", "password": "secret"},
    }
    as_client = f"--client.config.file={write_yaml(tmp_path / 'client.yml', client)}"
    as_server = f"--web.config.file={write_yaml(tmp_path / 'web.yml', web)}"
    with Cluster(tmp_path, 2) as cluster:
        flags = (EVERYWHERE, *QUICK, as_server, as_client, "--peers.allow=10.77.0.0/24")
        runs = [
            cluster.gpuvitals(rank, "run", *flags, *cluster.train("tcp://10.77.0.1:23456", rank, 2))
            for rank in range(2)
        ]

        def why(*args):
            return cluster.why(cluster.outside, "--url=https://10.77.0.1:9477", as_client, *args)

        eventually(lambda: "2 of 2 ranks in sight" in why().stdout, PATIENCE, interval=1)
        (tmp_path / "stuck-1").touch()
        stuck = "rank 1 (node-b) is stuck in "
        eventually(lambda: stuck in why().stdout.partition("\n")[0], PATIENCE, interval=1)
        verdict = json.loads(why("--json").stdout)["verdict"]
        assert (verdict["state"], verdict["ranks"]) == ("hung", [1])
        assert "read_labels" in [frame["function"] for frame in verdict["stack"]]
        assert set(verdict["stack"][0]) == {"file", "line", "function"}

        anonymous = cluster.why(cluster.outside, "--url=https://10.77.0.1:9477")
        assert (anonymous.returncode, anonymous.stdout) == (1, "")
        (tmp_path / "end").touch()
        (tmp_path / "stuck-1").unlink()
        assert [run.wait(PATIENCE) for run in runs] == [0, 0]


def test_by_file_an_exporter_on_loopback_gives_a_partial_view_with_the_remedy(tmp_path):
    store = tmp_path / "store"
    with Cluster(tmp_path, 2) as cluster:
        cluster.gpuvitals(0, "serve", EVERYWHERE, *QUICK)
        on_loopback = cluster.gpuvitals(1, "serve", *QUICK)
        runs = [
            cluster.gpuvitals(rank, "run", "--no-serve", *cluster.train(f"file://{store}", rank, 2))
            for rank in range(2)
        ]
        eventually(lambda: cluster.whole(0)["missing"][0]["address"] == "10.77.0.2:9477", PATIENCE)
        job = cluster.says(0, "unknown")
        assert job["verdict"]["summary"].endswith("(partial view: rank 1 missing)")
        assert job["job_id"] == cluster.local(1)["job_id"]
        text = cluster.why(cluster.nodes[0]).stdout
        assert "Missing rank 1 at 10.77.0.2:9477" in text
        assert "--web.listen-address" in text
        assert Metrics(cluster.get(0, "/metrics")).value("gpuvitals_job_missing_ranks") == 1

        on_loopback.terminate()
        on_loopback.wait()
        cluster.gpuvitals(1, "serve", EVERYWHERE, *QUICK)
        assert cluster.says(0, "healthy")["missing"] == []
        (tmp_path / "end").touch()
        assert [run.wait(PATIENCE) for run in runs] == [0, 0]
        cluster.says(1, "finished")


def test_an_elastic_restart_keeps_the_id_and_replaces_the_ranks(tmp_path):
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:29400", "--rdzv-id=nightly"),
        "--local-addr=10.77.0.1",
    ]
    with Cluster(tmp_path, 1) as cluster:
        cluster.gpuvitals(0, "run", *QUICK, "--", *torchrun, TRAIN, tmp_path, "env://")
        before = cluster.says(0, "healthy")
        assert before["job_id"].startswith("nightly-")
        old_pids = {rank["pid"] for rank in before["ranks"]}
        (tmp_path / "raise-1").touch()

        def restarted():
            job = cluster.whole(0)
            pids = {rank["pid"] for rank in job["ranks"]}
            return len(pids - old_pids) == 2 and job["verdict"]["state"] == "healthy" and job

        assert eventually(restarted, PATIENCE, interval=0.2)["job_id"] == before["job_id"]
        assert len(json.loads(cluster.get(0, "/json"))["jobs"]) == 1
