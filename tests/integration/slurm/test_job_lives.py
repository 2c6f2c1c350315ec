"""Unedited jobs on a real Slurm, through real Prometheus and Alertmanager.

The jobs all start together, since a time limit and the alert on a hang each take a minute.
"""

import json
from types import SimpleNamespace

import pytest

from tests.integration.slurm.cluster import HANG_AFTER, JOB_FOLDER, Cluster
from tests.support.prometheus import promtool_complaints
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

RUNNING = ("healthy", "straggler", "slow")  # On a busy machine, a job can truly be slow.
ODD_NAME = 'sweep "a" <b> $(id) \\ %s ünï'


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def jobs(cluster):
    on_a, on_b = "--nodelist=node-a", "--nodelist=node-b"
    jobs = SimpleNamespace(
        limited=cluster.train(on_b, srun=""),
        hanging=cluster.train("--nodes=2"),
        interrupted=cluster.train("--nodes=2", "--job-name=pretrain", "--account=vision"),
        crashing=cluster.train("--nodes=2", srun="srun --kill-on-bad-exit"),
        faulting=cluster.train(on_b, srun=""),
        array=cluster.train(on_a, "--array=7-8", "--job-name=sweep", user="grace"),
    )
    cluster.wait_for(jobs.hanging, *RUNNING)
    cluster.ask("stuck", jobs.hanging, rank=1)
    cluster.wait_for(jobs.limited, *RUNNING, node=1)  # However long it takes to start.
    cluster.slurm.scontrol("update", f"JobId={jobs.limited}", "TimeLimit=1")
    return jobs


def test_plain_srun_python_is_watched_and_attributed(cluster, jobs):
    job = cluster.wait_for(jobs.interrupted, *RUNNING)
    known_as = {"kind": "slurm", "name": "pretrain", "account": "vision", "user": "ada"}
    assert job["workload"] == {**known_as, "id": jobs.interrupted}
    whole = json.loads(cluster.get(f"/jobs/{job['job_id']}", node=1))
    assert whole["workload"] == job["workload"]
    assert [(rank["host"], rank["owner"]["slurm_job_id"]) for rank in whole["ranks"]] == [
        ("node-a", jobs.interrupted),
        ("node-b", jobs.interrupted),
    ]
    for node in (0, 1):
        metrics = cluster.metrics(node)
        named = {"job_id": job["job_id"], "scheduler_id": jobs.interrupted, **known_as}
        assert metrics.value("gpuvitals_job_info", **named) == 1
        assert metrics.value("gpuvitals_workload_watched", slurm_job_id=jobs.interrupted) == 1


def test_an_idle_allocation_has_its_names_and_an_opted_out_job_is_not_watched(cluster, jobs):
    slurm = cluster.slurm
    job = slurm.submit(
        "srun printenv PYTHONPATH; sleep 600",
        *("--nodelist=node-b", "--gres=gpu:2", f"--job-name={ODD_NAME}", "--account=speech"),
        user="grace",
        env={"GPUVITALS_DISABLE": "1", "PYTHONPATH": "/own"},
    )
    eventually(lambda: slurm.output(job) == "/own\n")
    eventually(lambda: cluster.metrics(1).select("gpuvitals_workload_info", slurm_job_id=job))
    metrics = cluster.metrics(1)
    held = {"slurm_job_id": job, "user": "grace"}
    assert len(metrics.select("gpuvitals_workload_info", **held)) == 2
    names = metrics.select("gpuvitals_workload_name_info", name=ODD_NAME, account="speech", **held)
    assert len(names) == 2
    assert [one.value for one in metrics.select("gpuvitals_workload_watched", **held)] == [0, 0]
    assert promtool_complaints(metrics.text) == ""

    slurm.controller.run("scancel", job)
    eventually(lambda: slurm.nodes[1].run("grep", "-rw", job, JOB_FOLDER, check=False).returncode)
    assert slurm.nodes[1].run("grep", "-rw", jobs.hanging, JOB_FOLDER).stdout


def test_the_tasks_of_an_array_have_the_ids_that_squeue_prints(cluster, jobs):
    finishing, cancelled = (f"{jobs.array}_{task}" for task in (7, 8))
    for task in (finishing, cancelled):
        workload = cluster.wait_for(task, *RUNNING)["workload"]
        assert (workload["name"], workload["user"], workload["account"]) == ("sweep", "grace", "")
    cluster.ask("end", cluster.slurm.job(finishing)["JobId"], user="grace")
    cluster.slurm.scontrol("suspend", cancelled)  # Slurm then ends it with SIGKILL alone.
    cluster.wait_for(cancelled, "suspended")
    cluster.slurm.controller.run("scancel", cancelled)
    cluster.assert_nobody_is_paged(cluster.wait_for(finishing, "finished"))
    cluster.assert_nobody_is_paged(cluster.wait_for(cancelled, "cancelled"))


def test_a_crash_is_a_failure_that_pages_though_srun_terminates_the_other_rank(cluster, jobs):
    cluster.wait_for(jobs.crashing, *RUNNING)
    cluster.ask("raise", jobs.crashing, rank=1)
    eventually(lambda: cluster.slurm.job(jobs.crashing)["JobState"] == "FAILED")
    job = eventually(
        lambda: (job := cluster.wait_for(jobs.crashing, "failed"))["verdict"]["ranks"] and job
    )
    assert (job["verdict"]["ranks"], job["verdict"]["ended_by"]) == ([1], None)
    assert "ValueError" in job["verdict"]["summary"]
    eventually(lambda: "GpuVitalsJobRankFailed" in cluster.notifications(job))


def test_a_rank_that_dies_without_a_trace_before_its_script_has_failed(cluster, jobs):
    job = cluster.wait_for(jobs.faulting, *RUNNING, node=1)
    cluster.slurm.nodes[1].run("kill", "-KILL", job["ranks"][0]["pid"])
    assert cluster.wait_for(jobs.faulting, "failed", node=1)["verdict"]["ranks"] == [0]
    eventually(lambda: "GpuVitalsJobRankFailed" in cluster.notifications(job))


def test_a_suspension_a_requeue_and_a_cancel_page_nobody(cluster, jobs):
    slurm, job = cluster.slurm, jobs.interrupted
    cluster.wait_for(job, *RUNNING)
    slurm.scontrol("suspend", job)
    cluster.wait_for(job, "suspended", node=1)
    eventually(
        lambda: cluster.attempts(job)[0]["ranks"][0]["progress_age_seconds"] > HANG_AFTER + 2
    )
    cluster.assert_nobody_is_paged(cluster.wait_for(job, "suspended"))
    slurm.scontrol("resume", job)
    cluster.wait_for(job, *RUNNING)

    slurm.scontrol("requeue", job)
    cluster.assert_nobody_is_paged(cluster.wait_for(job, "cancelled"))
    eventually(lambda: slurm.job(job)["JobState"] == "PENDING")
    slurm.scontrol("update", f"JobId={job}", "StartTime=now")
    cluster.wait_for(job, *RUNNING, attempt=1)

    slurm.controller.run("scancel", job)
    ended = cluster.wait_for(job, "cancelled", attempt=1)
    assert ended["verdict"]["ended_by"] == "SIGTERM"
    cluster.wait_for(job, "cancelled", attempt=1, node=1)
    cluster.assert_nobody_is_paged(ended)


def test_a_hang_pages_and_keeps_its_diagnosis_when_it_is_cancelled(cluster, jobs):
    job = cluster.wait_for(jobs.hanging, "hung")
    page = eventually(lambda: cluster.notifications(job)["GpuVitalsJobHung"], timeout=120)
    assert "rank 1 (compute)" in page
    cluster.slurm.controller.run("scancel", jobs.hanging)
    for node in (0, 1):
        verdict = cluster.wait_for(jobs.hanging, "failed", node=node)["verdict"]
        assert (verdict["ranks"], verdict["cause"]) == ([1], "compute")
        assert (verdict["location"]["function"], verdict["ended_by"]) == ("read_labels", "SIGTERM")


def test_a_time_limit_pages_nobody_though_only_the_batch_script_is_warned(cluster, jobs):
    cluster.assert_nobody_is_paged(cluster.wait_for(jobs.limited, "cancelled", node=1))
    eventually(lambda: cluster.slurm.job(jobs.limited)["JobState"] == "TIMEOUT")
    assert [cluster.slurm.node(name)["Reason"] for name in ("node-a", "node-b")] == ["", ""]
