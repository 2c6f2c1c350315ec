"""Slurm as docs/slurm.md sets it up: the hooks, an exporter on each node, and the alerts."""

import contextlib
import json
import time
from pathlib import Path

from tests.support.alertmanager import Alertmanager
from tests.support.exporter import Metrics, fetch
from tests.support.prometheus import Prometheus
from tests.support.slurm import Slurm
from tests.support.standin import StandIn
from tests.support.tools import ROOT
from tests.support.waiting import eventually

TRAIN = Path(__file__).with_name("train.py")
HOOKS = "/opt/gpuvitals/slurm"
JOB_FOLDER = "/run/gpuvitals-jobs"
GPUS = 8
HANG_AFTER = 8


class Cluster(contextlib.ExitStack):
    """While it is open, this thread is on the cluster's network."""

    def start(self):
        self.slurm = slurm = self.enter_context(
            Slurm(
                f"TaskProlog={HOOKS}/task-prolog.sh",
                f"Prolog={HOOKS}/prolog.sh",
                f"Epilog={HOOKS}/epilog.sh",
                "PrologFlags=Alloc",
                gpus=GPUS,
                prepare=_install,
            )
        )
        self.enter_context(slurm.controller.network.entered())
        self.alertmanager = self.enter_context(Alertmanager(slurm.folder / "alertmanager"))
        self.prometheus = self.enter_context(
            Prometheus(
                slurm.folder / "prometheus",
                [f"{node.ip}:9477" for node in slurm.nodes],
                self.alertmanager.prometheus_config,
                [ROOT / "deploy/prometheus/rules/*.yml"],
            )
        )
        # A rank that ends before its exporter has started would make a different test.
        for index in range(len(slurm.nodes)):
            eventually(lambda index=index: self.get("/ready", index))

    def train(self, *options, srun="srun", user="ada"):
        return self.slurm.submit(f"{srun} python {TRAIN}", "--gres=gpu:1", *options, user=user)

    def ask(self, fault, slurm_job, rank=0, user="ada"):
        (self.slurm.folder / "home" / user / f"{fault}-{slurm_job}-{rank}").touch()

    def get(self, path, node=0):
        return fetch(f"http://{self.slurm.nodes[node].ip}:9477{path}")

    def metrics(self, node=0):
        return Metrics(self.get("/metrics", node).decode())

    def attempts(self, scheduler_id, node=0):
        """The JSON of each run of a Slurm job, oldest first."""
        jobs = json.loads(self.get("/json", node))["jobs"]
        own = [job for job in jobs if job["workload"]["id"] == scheduler_id]
        return sorted(own, key=lambda job: job["started_at_unix_ms"])

    def wait_for(self, scheduler_id, *states, attempt=0, node=0, timeout=120):
        def check():
            job = self.attempts(scheduler_id, node)[attempt]
            assert job["verdict"]["state"] in states, job["verdict"]
            return job

        return eventually(check, timeout, interval=0.3)

    def states_scraped(self, job):
        series = f'gpuvitals_job_state{{job_id="{job["job_id"]}"}}'
        return {
            row["state"] for row, _ in self.prometheus.query(f"max_over_time({series}[1h]) > 0")
        }

    def notifications(self, job):
        """The descriptions of the job's alerts that reached a person, by name."""
        alerts = [
            a for a in self.alertmanager.notified if a["labels"].get("job_id") == job["job_id"]
        ]
        return {a["labels"]["alertname"]: a["annotations"]["description"] for a in alerts}

    def assert_nobody_is_paged(self, job):
        """Waits until the rules have seen the job's state. No alert may even have been pending."""
        eventually(lambda: job["verdict"]["state"] in self.states_scraped(job))
        seen_at = time.time()
        eventually(lambda: self._rules_evaluated_at() > seen_at, interval=0.3)
        assert self.states_scraped(job).isdisjoint({"hung", "failed"})
        alerts = f'ALERTS{{job_id="{job["job_id"]}", severity="critical"}}'
        assert self.prometheus.query(f"count_over_time({alerts}[1h])") == []
        assert self.notifications(job) == {}

    def _rules_evaluated_at(self):
        own = Metrics(fetch(f"{self.prometheus.url}/metrics").decode())
        samples = own.select("prometheus_rule_group_last_evaluation_timestamp_seconds")
        return min(sample.value for sample in samples)


def _install(slurm):
    for node in slurm.nodes:
        node.run("mkdir", "-p", "/opt/gpuvitals", JOB_FOLDER)
        node.run("cp", "-r", ROOT / "deploy/slurm", HOOKS)
        node.run("gpuvitals", "install-probe", "/opt/gpuvitals/probe")
        driver = StandIn(slurm.folder / f"driver-{node.name}", gpus=GPUS)
        node.start(
            "gpuvitals",
            *("gpuvitals", "serve", "--web.listen-address=:9477", "--path.kmsg=/nonexistent"),
            "--state-dir=/run/gpuvitals-state",
            f"--dcgm.hpc-job-mapping-dir={JOB_FOLDER}",
            f"--job.hang-after={HANG_AFTER}s",
            env=driver.env,
        )
