"""A `run` in which nothing reports says so early, and gives the true reason."""

import subprocess
import sys

import pytest

from tests.support.tools import RANK_PROCESS

IMPATIENT = (
    "import sys; from gpuvitals.launcher import silence; silence.WARN_AFTER = float(sys.argv[1]);"
    "from gpuvitals.cli.main import main; sys.exit(main(['run', '--no-serve', *sys.argv[2:]]))"
)
WAIT = "import sys; sys.stdin.read()"


def run(spawn, warn_after, *words):
    return spawn(sys.executable, "-c", IMPATIENT, warn_after, *words, stderr=subprocess.PIPE)


def test_a_python_that_skips_the_probe_is_warned_of_while_it_runs(spawn):
    process = run(spawn, 0.1, sys.executable, "-I", "-c", WAIT)
    assert "no process reports on this node yet; none was seen" in process.stderr.readline()
    assert process.poll() is None
    assert "heeds PYTHONPATH" in process.communicate("")[1]


@pytest.mark.slow
def test_a_job_with_torch_and_no_steps_is_not_told_to_mend_its_python(spawn):
    _, said = run(spawn, 600, sys.executable, "-c", "import torch").communicate("")
    assert "gpuvitals.step()" in said
    assert "PYTHONPATH" not in said


@pytest.mark.parametrize("reports", [True, False])
def test_only_a_page_of_this_run_keeps_the_warning_away(monkeypatch, env, reports):
    from gpuvitals.launcher import silence

    rank = [sys.executable, RANK_PROCESS, "my-job"]
    subprocess.run(rank, env=env | {"GPUVITALS_RUN_ID": "ours"}, input=b"", check=True)
    monkeypatch.setattr(silence, "WARN_AFTER", 0)
    monkeypatch.setattr(silence.threading.Thread, "start", silence.threading.Thread.run)
    warnings, run_id = [], "ours" if reports else "another"
    silence.SilenceWatch(env["GPUVITALS_PAGE_DIR"], run_id, warnings.append).end()
    assert len(warnings) == (0 if reports else 1)


def test_a_run_around_another_does_not_deny_what_that_one_reported(spawn):
    inner = (sys.executable, "-m", "gpuvitals", "run", "--no-serve")
    _, said = run(spawn, 600, *inner, sys.executable, RANK_PROCESS, "my-job").communicate("")
    assert "job my-job" in said
    assert "no process report" not in said
