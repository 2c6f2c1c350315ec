"""The folder's bounds, its writes, and the reports of several nodes in it."""

import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest

from gpuvitals.json_api.records import as_dict
from gpuvitals.reports.archive import Archive
from gpuvitals.reports.budget import Budget, Limits
from gpuvitals.reports.folder import ReportFolder
from tests.support.reports import save, stored_report

DAY = 86400
WRITER = """
import sys
from gpuvitals.reports.folder import ReportFolder
folder = ReportFolder(sys.argv[1])
folder.write("job@0.json", b"a" * 500_000)
print(flush=True)
while True:
    for letter in (b"a", b"b"):
        folder.write("job@0.json", letter * 500_000)
"""


def fill(state_dir, name, count, age=0, **changes):
    """The job with the highest number is the newest."""
    for number in range(count):
        path = save(state_dir, stored_report(job_id=f"{name}-{number}", **changes))
        written_at = time.time() - age - count + number
        os.utime(path, (written_at, written_at))


def enforce(state_dir, **limits):
    budget = Budget(ReportFolder(str(state_dir)), Limits(**limits))
    budget.enforce(time.time())
    return budget.dropped, sorted(job.job_id for job in Archive(str(state_dir)).jobs())


@pytest.mark.parametrize("flooder", [{"uid": 7}, {"owner": {"namespace": "sweeps"}}])
def test_a_user_with_many_jobs_loses_their_own_oldest_reports(state_dir, flooder):
    fill(state_dir, "quiet", 3, age=DAY)
    fill(state_dir, "busy", 30, **flooder)
    dropped, left = enforce(state_dir, reports=10)
    assert left == [*(f"busy-{n}" for n in range(24, 30)), "quiet-0", "quiet-1", "quiet-2"]
    assert dropped == {"age": 0, "budget": 24}


def test_a_user_with_large_reports_pays_for_the_bytes(state_dir):
    fill(state_dir, "small", 8, age=DAY)
    fill(state_dir, "large", 4, uid=7, padding="x" * 200_000)
    _, left = enforce(state_dir, bytes=600_000)
    assert Counter(job_id.partition("-")[0] for job_id in left) == {"small": 8, "large": 2}


def test_old_reports_and_abandoned_writes_go_and_other_files_stay(state_dir):
    fill(state_dir, "old", 2, age=31 * DAY)
    fill(state_dir, "new", 1, age=29 * DAY)
    abandoned, notes = state_dir / "reports/.a@0.json.1.tmp", state_dir / "reports/notes.json"
    for path in (abandoned, notes):
        path.touch()
        os.utime(path, (0, 0))
    assert enforce(state_dir) == ({"age": 2, "budget": 0}, ["new-0"])
    assert (abandoned.exists(), notes.exists()) == (False, True)


def test_the_recorder_makes_room_as_soon_as_it_is_over_the_bound(bench, recording):
    recording.restart(limits=Limits(reports=5))
    for number in range(12):
        bench.rank(job_id=f"job-{number}").step().finish()
        recording.sample()
    kept = len(Archive(str(recording.state_dir)).jobs())
    assert 4 <= kept <= 5
    assert recording.recorder.status().dropped["budget"] == 12 - kept


@pytest.mark.slow
def test_a_writer_that_is_killed_at_any_moment_leaves_a_whole_file(state_dir):
    pauses, path = random.Random(0), state_dir / "reports/job@0.json"
    whole = (b"a" * 500_000, b"b" * 500_000)
    for _ in range(5):
        command = [sys.executable, "-c", WRITER, state_dir]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            seen = [path.read_bytes() in whole for _ in range(pauses.randrange(50, 200))]
            writer.kill()
        assert all(seen)
        assert path.read_bytes() in whole
    assert state_dir.stat().st_mode & 0o077 == 0


def test_nodes_that_share_the_folder_make_one_job_with_the_best_verdict(state_dir):
    whole = stored_report()
    vague = whole["verdict"] | {"ranks": [], "summary": "a collective failed"}
    unseen = [{"ranks": [1], "address": None, "reason": "gone", "remedy": "none"}]
    for rank, changes in enumerate([{"verdict": vague, "missing": unseen}, {}]):
        own = whole["ranks"][rank] | {"host": f"node-{rank}"}
        rows = [own, {"rank": 1 - rank, "host": "as heard"}]
        part = {"host": f"node-{rank}", "ranks": rows, "gpus": [whole["gpus"][rank]]}
        save(state_dir, whole | part | changes)
    archive = Archive(str(state_dir))
    (listed,) = archive.jobs()
    report = as_dict(archive.report(whole["job_id"]))
    assert listed.verdict.summary == report["verdict"]["summary"] == whole["verdict"]["summary"]
    assert [rank["host"] for rank in report["ranks"]] == ["node-0", "node-1"]
    assert len(report["gpus"]) == 2


def test_a_job_that_nobody_has_reported_on_for_a_while_is_not_called_running(state_dir):
    for job_id, age in (("lost", 600), ("fresh", 5)):
        times = {"ended_at_unix_ms": None, "updated_at_unix_ms": round((time.time() - age) * 1e3)}
        save(state_dir, stored_report(job_id=job_id, running=True, **times))
    jobs = {j.job_id: (j.running, j.ended_at_unix_ms) for j in Archive(str(state_dir)).jobs()}
    assert jobs == {"lost": (False, None), "fresh": (True, None)}
