"""The shipped Slurm scripts on their own, in the conditions that could make one fail."""

import fcntl
import subprocess

import pytest

from gpuvitals.workloads.job_mapping import list_grants
from gpuvitals.workloads.model import Workload
from tests.support.tools import ROOT

JOB = {"SLURM_JOB_ID": "4711", "SLURM_JOB_GPUS": "0,3", "SLURM_JOB_USER": "ada"}


@pytest.fixture(params=["sh", "bash --posix"])
def hook(request, tmp_path):
    """Runs a script with its folders under `tmp_path`. Many systems' sh is bash."""
    for folder in ("bin", "probe/bootstrap"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "probe/bootstrap/sitecustomize.py").touch()
    set_squeue(tmp_path, "exit 1")

    def hook(name, **env):
        script = (ROOT / f"deploy/slurm/{name}.sh").read_text()
        script = script.replace("=/opt/gpuvitals", f"={tmp_path}").replace("=/run", f"={tmp_path}")
        script = script.replace("PATH=/usr/local/bin", f"PATH={tmp_path}/bin")
        command = [*f"/bin/{request.param}".split(), "-c", script]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return hook


def set_squeue(folder, script):
    (folder / "bin/squeue").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin/squeue").chmod(0o755)


def holders(tmp_path):
    grants = list_grants(str(tmp_path / "gpuvitals-jobs"))
    return [(grant.device_id, grant.owner.slurm_job_id, grant.owner.user) for grant in grants]


def test_the_task_prolog_keeps_the_users_path_and_address(hook, tmp_path):
    probe, address = f"{tmp_path}/probe/bootstrap", "export GPUVITALS_ADVERTISE_ADDRESS=:9477\n"
    assert hook("task-prolog") == f"export PYTHONPATH={probe}\n{address}"
    own = r"/my code/*:$(id):\n%s"
    strict = {"SHELLOPTS": "errexit:nounset", "PATH": "/nowhere", "GPUVITALS_DISABLE": "0"}
    assert (
        hook("task-prolog", PYTHONPATH=own, **strict)
        == f"export PYTHONPATH={probe}:{own}\n{address}"
    )
    assert hook("task-prolog", PYTHONPATH=f"/a:{probe}", GPUVITALS_ADVERTISE_ADDRESS="x:1") == ""


def test_the_task_prolog_leaves_alone_a_task_that_it_cannot_or_may_not_watch(hook, tmp_path):
    assert hook("task-prolog", GPUVITALS_DISABLE="1") == ""
    assert hook("task-prolog", PYTHONPATH="/a\nexport B=1") == ""
    assert hook("task-prolog", PYTHONPATH="é" * 2100, LC_ALL="C.UTF-8") == ""
    (tmp_path / "probe/bootstrap/sitecustomize.py").unlink()
    assert hook("task-prolog") == ""


def test_jobs_that_share_a_gpu_come_and_go_without_a_controller(hook, tmp_path):
    other = {**JOB, "SLURM_JOB_ID": "47", "SLURM_JOB_GPUS": "3", "SLURM_JOB_USER": "grace"}
    for job in (JOB, JOB, other, {"SLURM_JOB_ID": "5"}, {}):
        hook("prolog", **job)
    assert holders(tmp_path) == [("0", "4711", "ada"), ("3", "4711", "ada"), ("3", "47", "grace")]
    hook("epilog", **other)
    hook("epilog")
    assert holders(tmp_path) == [("0", "4711", "ada"), ("3", "4711", "ada")]
    hook("epilog", **JOB)
    assert [path.name for path in (tmp_path / "gpuvitals-jobs").iterdir()] == [".lock"]


def test_a_name_with_line_breaks_cannot_change_the_user_or_the_account(hook, tmp_path):
    set_squeue(tmp_path, r"printf 'job=4711\nid=4700_7\naccount=a\nname=n\nuser=root\naccount=b\n'")
    hook("prolog", **JOB)
    owner = list_grants(str(tmp_path / "gpuvitals-jobs"))[0].owner
    assert owner.workload == Workload("slurm", "4700_7", "n", "a", "ada")


def test_a_description_of_another_version_leaves_the_job_its_id(hook, tmp_path):
    hook("prolog", **JOB)
    (tmp_path / "gpuvitals-jobs/job-4711").write_text("version=2\nuser=ada\n")
    assert holders(tmp_path) == [("0", "4711", ""), ("3", "4711", "")]


def test_a_folder_that_cannot_be_written_fails_no_job(hook, tmp_path):
    folder = tmp_path / "gpuvitals-jobs"
    folder.touch()
    hook("prolog", **JOB)
    hook("epilog", **JOB)
    folder.unlink()
    for name in (".lock", ".job-4711"):
        (folder / name).mkdir(parents=True)
    hook("prolog", **JOB)
    hook("epilog", **JOB)


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["sh"], indirect=True)
def test_a_silent_controller_and_a_held_lock_only_delay_the_prolog(hook, tmp_path):
    set_squeue(tmp_path, "exec sleep 600")
    (tmp_path / "gpuvitals-jobs").mkdir()
    with (tmp_path / "gpuvitals-jobs/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        hook("prolog", **JOB)
    assert holders(tmp_path) == [("0", "4711", "ada"), ("3", "4711", "ada")]
