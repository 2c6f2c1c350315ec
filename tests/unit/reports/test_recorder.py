"""What a report holds, and what becomes of it when exporters and folders fail."""

import errno
import json
import logging
import os
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from msgspec import convert

from gpuvitals.devices.health.model import Health, HealthReason, Xid
from gpuvitals.devices.model import Device, Process
from gpuvitals.jobs.efficiency.model import TimeSeconds
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.json_api.job_records import VerdictJson
from gpuvitals.json_api.report_records import ReportJson
from gpuvitals.probe.formats.layout import Group, Phase
from gpuvitals.reports import stage
from gpuvitals.reports.folder import MAX_REPORT_BYTES, ReportFolder
from gpuvitals.reports.history import bounded
from gpuvitals.reports.timeline import MAX_PERIODS, Timeline
from gpuvitals.reports.verdict_log import VerdictLog
from gpuvitals.settings import Settings
from gpuvitals.ui.why import explain
from gpuvitals.util import logs
from tests.support.reports import save, stored_report
from tests.support.waiting import eventually

STORED = stored_report()


@pytest.fixture
def ranks(bench):
    return [bench.rank(rank=n, world_size=2, host="node-a", gpu_uuid=f"GPU-{n}") for n in range(2)]


def hang(recording, ranks, seconds=15):
    """Rank 0 waits in a collective that rank 1 never reaches."""
    clock = recording.bench.clock
    ranks[0].page.groups[0][Group.ENQUEUED] += 1
    ranks[0].page.set_phase(Phase.COLLECTIVE, clock.ns)
    for _ in range(seconds):
        ranks[1].page.set_stack([("data.py", 88, "decode_image")], clock.ns)
        for rank in ranks:
            rank.page.heartbeat(clock.ns)
        recording.sample()


def gpu(energy, **more):
    return Device(0, "GPU-0", "H100", readings={"energy_joules": energy}, **more)


def test_it_has_each_verdict_and_the_quantiles_of_the_whole_run(recording, ranks):
    recording.train(ranks, 20)
    recording.train(ranks, 30, late_ms=100)
    recording.train(ranks, 70)  # The slow steps leave the exporter's own window.
    for rank in ranks:
        rank.finish()
    recording.sample()
    report = recording.report()
    assert recording.states()[-4:] == ["healthy", "straggler", "healthy", "finished"]
    slow = report["timeline"][-3]
    assert (slow["verdict"]["ranks"], slow["verdict"]["cause"]) == ([1], "dataloader")
    assert slow["until_unix_ms"] - slow["from_unix_ms"] == pytest.approx(30_000, abs=10_000)
    assert report["step"]["p99_ms"] == pytest.approx(200, rel=0.02)
    assert (report["running"], report["report_version"]) == (False, 1)
    places = [(rank["host"], rank["uuid"]) for rank in report["ranks"]]
    assert places == [("node-a", "GPU-0"), ("node-a", "GPU-1")]


def test_a_restarted_exporter_carries_on_with_the_timeline_energy_and_peak(bench, recording):
    rank = bench.rank(gpu_uuid="GPU-0")
    for second in range(20):
        memory = 900 if second == 5 else 100
        bench.devices = [gpu(1000 + 10 * second, processes=(Process(os.getpid(), memory, None),))]
        recording.train([rank], 1)
    recording.sample(after=0, is_last=True)
    before = recording.report()
    recording.restart_recorder()
    bench.clock.advance(100)
    for energy in (3000, 5, 15):  # The driver is reloaded between the first two.
        bench.devices = [gpu(energy, processes=(Process(os.getpid(), 100, None),))]
        recording.train([rank], 1)
    rank.finish()
    recording.sample()
    bench.devices = [gpu(9999)]
    recording.sample(is_last=True)
    after = recording.report()
    assert after["timeline"][: len(before["timeline"])] == before["timeline"]
    resumed = after["timeline"][len(before["timeline"])]
    assert resumed["from_unix_ms"] - before["timeline"][-1]["until_unix_ms"] >= 100_000
    (used,) = after["gpus"]
    assert (used["energy_joules"], used["peak_memory_bytes"]) == (2010, 900)


def test_only_the_faults_of_its_own_gpus_and_time_are_in_it(bench, recording):
    rank = bench.rank(gpu_uuid="GPU-0")
    recording.train([rank], 2)
    now = bench.clock().unix
    hot = Health("degraded", (HealthReason("thermal", "degraded", "It is too hot."),))
    bench.devices = [
        gpu(1, xids=(Xid(48, 1, now - 3600), Xid(79, 1, now)), health=hot),
        Device(1, "GPU-other", xids=(Xid(94, 1, now),)),
    ]
    recording.train([rank], 2)
    (used,) = recording.report()["gpus"]
    assert [fault["code"] for fault in used["faults"]] == ["XID 79", "thermal"]


def test_a_later_exporter_leaves_the_end_that_an_earlier_one_saw(recording, ranks):
    recording.train(ranks, 20)
    hang(recording, ranks)
    for rank in ranks:
        rank.die()
    recording.sample(after=3)
    before = recording.report()
    assert (before["verdict"]["state"], before["verdict"]["ranks"]) == ("failed", [1])
    recording.restart()
    recording.sample(is_last=True)
    assert recording.report() == before


def test_an_end_that_no_exporter_saw_is_added_even_after_the_retention(bench, recording, ranks):
    recording.train(ranks, 20)
    hang(recording, ranks)
    for rank in ranks:
        rank.die()
    recording.restart()
    assert recording.sample(after=1000).jobs == ()
    report = recording.report()
    assert (report["running"], recording.states()[-2]) == (False, "hung")
    assert report["ended_at_unix_ms"] / 1e3 == pytest.approx(bench.clock().unix - 1000, abs=5)
    assert "data.py:88 in decode_image" in "\n".join(explain(report))


def test_a_restart_by_the_launcher_goes_on_in_the_same_report(bench, recording):
    first = bench.rank()
    recording.train([first], 15)
    first.finish(1, "ValueError")
    recording.sample()
    recording.train([bench.rank(attempt=1)], 15)
    report = recording.report()
    periods = [(period["attempt"], period["verdict"]["state"]) for period in report["timeline"]]
    assert ((0, "failed") in periods, periods[-1]) == (True, (1, "healthy"))
    assert (report["attempt"], report["ended_at_unix_ms"]) == (1, None)


def test_looking_deletes_no_page(bench):
    bench.rank().step().finish()
    bench.restart(keeps_state=False)
    for _ in range(3):
        assert bench.sample(after=1000).jobs == ()
    assert len(list(bench.folder.iterdir())) == 1


def test_a_job_id_cannot_name_a_file_elsewhere(bench, recording, state_dir):
    recording.train([bench.rank(job_id="../../up", host="../a/b")], 1)
    (path,) = (each for each in state_dir.parent.rglob("*.json"))
    assert path.parent == state_dir / "reports"
    assert recording.report("../../up")["host"] == "../a/b"


def test_a_full_folder_keeps_the_last_report_and_is_tried_again(
    recording, ranks, state_dir, monkeypatch, caplog
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recording.train(ranks, 20)
    before = recording.report()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for rank in ranks:
            rank.finish()
        for _ in range(12):
            recording.sample()
        assert recording.report() == before
        assert recording.recorder.status().works is False
    assert len(list((state_dir / "reports").iterdir())) == 1
    assert caplog.text.count("No space left") == 1
    recording.sample(after=10)
    assert (recording.states()[-1], recording.recorder.status().works) == ("finished", True)


def test_a_hung_folder_holds_up_no_sample_and_no_shutdown(bench, state_dir, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(ReportFolder, "write", lambda *_: (entered.set(), released.wait()))
    monkeypatch.setattr(stage, "HUNG_AFTER", 0.0)
    monkeypatch.setattr(stage, "_SECONDS_TO_CLOSE", 0.01)
    settings = Settings(state_dir=str(state_dir), page_dir=str(state_dir))
    reports = stage.ReportStage(settings, JobMonitor(settings, bench.owner_of))
    bench.rank().step()
    try:
        reports.record(bench.sample(), ())
        eventually(entered.is_set)
        assert [reports.record(bench.sample(), ()).works for _ in range(20)] == [False] * 20
        reports.close()
    finally:
        released.set()


@pytest.mark.parametrize(("text", "stays"), [('{"report_version": 2}', True), ('{"job', False)])
def test_a_newer_file_stays_and_a_corrupt_one_is_replaced(recording, ranks, state_dir, text, stays):
    recording.train(ranks, 1)
    (path,) = (state_dir / "reports").iterdir()
    path.write_text(text)
    recording.restart_recorder()
    recording.train(ranks, 1)
    assert json.loads(path.read_text())["report_version"] == (2 if stays else 1)


def test_a_verdict_that_flaps_keeps_its_first_and_last_periods():
    timeline = Timeline()
    for second in range(MAX_PERIODS + 50):
        verdict = VerdictJson(("healthy", "slow")[second % 2], [], None, str(second), [])
        timeline.note(verdict, 0, second * 1000, continuous=True)
    summaries = [period.verdict.summary for period in timeline.periods]
    assert (len(summaries), timeline.omitted) == (MAX_PERIODS, 50)
    assert (summaries[0], summaries[-1]) == ("0", str(MAX_PERIODS + 49))


def test_a_report_that_is_too_large_keeps_its_verdict_and_its_culprit():
    report = stored_report()
    report["ranks"] = [report["ranks"][0] | {"rank": rank} for rank in range(2000)]
    report["timeline"] *= 400
    report["verdict"]["ranks"] = [1999]
    data = bounded(convert(report, ReportJson))
    kept = json.loads(data)
    assert len(data) <= MAX_REPORT_BYTES
    assert (kept["verdict"]["ranks"], kept["ranks"][-1]["rank"]) == ([1999], 1999)
    assert len(kept["timeline"]) + kept["timeline_omitted"] == len(report["timeline"])


def test_each_change_of_verdict_is_one_log_line(bench, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logs.configure("info", "json")
    rank, log = bench.rank(), VerdictLog()
    for _ in range(20):
        rank.step(times=10)
        log.note(bench.sample().jobs)
    rank.finish(1, "ValueError")
    for _ in range(3):
        log.note(bench.sample().jobs)
    *before, last = map(json.loads, capsys.readouterr().err.splitlines())
    assert [line["state"] for line in before] in (["healthy"], ["starting", "healthy"])
    expected = {
        "level": "warn",
        "job_id": "job",
        "state": "failed",
        "cause": "exited",
        "ranks": "0",
    }
    assert expected.items() <= last.items()
    assert "raised ValueError" in last["msg"]


def test_a_restarted_exporter_serves_the_verdict_losses_and_times_of_its_report(bench, state_dir):
    """The pages alone say only that both ranks were killed."""
    measured = {f"{activity}_seconds" for activity in TimeSeconds.__struct_fields__}
    for number in range(2):
        rank = bench.rank(job_id=STORED["job_id"], rank=number, world_size=2, host="node-a")
        for signal in SIGNALS:
            if signal.key in measured:
                rank.page.set_signal(signal.slot, 0)
        rank.step().die()
    bench.clock.advance(3)
    (job,) = bench.sample().jobs
    assert job.view.verdict.location is None
    now = round(time.time() * 1e3)
    loss = {"cause": "gc", "ranks": [1], "seconds": 9.0, "ratio": 0.3}
    times = {"ended_at_unix_ms": now, "updated_at_unix_ms": now, "time_seconds": {"hung": 40}}
    save(state_dir, stored_report(uid=os.getuid(), losses=[loss], **times))
    settings = replace(bench.settings, state_dir=str(state_dir))
    monitor = JobMonitor(settings, bench.owner_of, clock=bench.clock)
    with closing(monitor), closing(stage.ReportStage(settings, monitor)) as reports:

        def carried_on():
            reports.record(training := monitor.sample(()), ())
            return training.jobs[0].view.losses and training.jobs[0].view

        view = eventually(carried_on)
    assert [(each.cause, each.seconds) for each in view.losses] == [("gc", 9.0)]
    assert (view.verdict.ranks, view.verdict.location.function) == ((1,), "decode_image")
    assert view.efficiency.time_seconds.hung == 40
    assert view.verdict.summary == STORED["verdict"]["summary"]
