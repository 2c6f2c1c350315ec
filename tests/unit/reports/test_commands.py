"""`jobs`, `report` and `why` on a machine with reports and no exporter."""

import json
import time

import pytest
from hypothesis import given, settings

from gpuvitals.cli.jobs import LATEST_ENDED
from gpuvitals.json_api.records import as_dict
from gpuvitals.reports.archive import Archive
from gpuvitals.ui.job_list import job_table
from gpuvitals.ui.report.comparison import comparison_lines
from gpuvitals.ui.report.text import report_lines
from gpuvitals.ui.why import explain
from tests.support.browser import chromium
from tests.support.mutations import mutations
from tests.support.reports import save, stored_report

STORED = stored_report()
MARKUP = "<img src=x onerror=document.title=1></title>\"'><script>document.title=1</script>\x1b[2J"


def job(job_id, state="finished", ago=0, running=False, scheduler_id="", name="", **changes):
    now = round((time.time() - ago) * 1e3)
    return stored_report(
        job_id=job_id,
        running=running,
        started_at_unix_ms=now - 60_000,
        updated_at_unix_ms=now,
        ended_at_unix_ms=None if running else now,
        verdict={"state": state, "ranks": [], "cause": None, "summary": job_id, "evidence": []},
        workload={"kind": "slurm", "id": scheduler_id, "name": name},
        **changes,
    )


def test_a_job_that_finished_after_losing_much_says_so_in_the_list_and_the_report(
    gpuvitals, state_dir
):
    lost = [{"cause": cause, "ranks": [], "seconds": 9, "ratio": 0.2} for cause in ("gc", "cpu")]
    save(state_dir, job("wasteful", losses=lost))
    heading, row = gpuvitals("jobs")[1].splitlines()
    assert row[heading.index("LOST") :].startswith("40%")
    assert gpuvitals("report")[1].startswith("wasteful, but lost 40% of its training time (18 s)")


def test_a_report_of_version_1_still_opens(gpuvitals, state_dir):
    save(state_dir, STORED)
    status, out, err = gpuvitals("why")
    assert (status, err) == (0, "")
    assert "rank 1 (node-a, GPU 1) is stuck in decode_image (data.py:88)" in out.splitlines()[0]
    assert "from its report: ended at" in out
    _, out, _ = gpuvitals("report", "4715_7")
    for expected in ("straggler", "waiting for its DataLoader", "XID 94", "83.3 Wh", "41.00 GiB"):
        assert expected in out
    shown = json.loads(gpuvitals("report", "--json")[1])
    assert shown.keys() >= STORED.keys()
    assert (shown["report_version"], len(shown["timeline"])) == (1, len(STORED["timeline"]))


def test_with_nothing_to_show_each_command_says_where_it_looked(gpuvitals, state_dir):
    for command, expected in (("why", 1), ("report", 1), ("jobs", 0)):
        status, out, err = gpuvitals(command)
        assert (status, out) == (expected, "")
        assert "nothing listens" in err
        assert f"{state_dir}/reports has no report" in err
    assert not state_dir.exists()


def test_jobs_lists_the_running_first_and_each_kind_worst_first(gpuvitals, state_dir):
    for each in (
        job("done", ago=10),
        job("crashed", "failed", ago=500),
        job("fine", "healthy", running=True),
        job("stuck", "hung", running=True),
        job("lost", "healthy", ago=900, running=True),
    ):
        save(state_dir, each)
    rows = gpuvitals("jobs")[1].splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["stuck", "fine", "crashed", "lost", "done"]
    assert ["running" in row for row in rows] == [True, True, False, False, False]
    assert json.loads(gpuvitals("jobs", "--json")[1])[0]["verdict"]["state"] == "hung"
    assert gpuvitals("why")[1].startswith("stuck\n")
    assert "no exporter saw its end" in gpuvitals("why", "lost")[1]


def test_only_the_latest_ended_jobs_are_listed_unless_all_are_asked_for(gpuvitals, state_dir):
    for number in range(LATEST_ENDED + 2):
        save(state_dir, job(f"job-{number}", "failed" if number else "finished", ago=number))
    _, out, err = gpuvitals("jobs")
    assert (len(out.splitlines()), "--all" in err) == (LATEST_ENDED + 1, True)
    assert f"job-{LATEST_ENDED} " not in out
    assert len(gpuvitals("jobs", "--all")[1].splitlines()) == LATEST_ENDED + 3
    assert gpuvitals("why")[1].startswith("job-0\n")


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("4715_7", "slurm-4722-aaaaaa"),
        ("4722", "slurm-4722-aaaaaa"),
        ("4717", "slurm-4717-dddddd"),  # It was requeued.
        ("4717-cc", "slurm-4717-cccccc"),
        ("471", "slurm-471-eeeeee"),
        ("sweep", "slurm-4715-bbbbbb"),
        ("4715", None),  # These are the tasks of an array.
        ("4999", None),
    ],
)
def test_a_job_is_found_as_its_owner_knows_it(gpuvitals, state_dir, wanted, found):
    for each in (
        job("slurm-4722-aaaaaa", ago=50, scheduler_id="4715_7", name="sweep"),
        job("slurm-4715-bbbbbb", ago=40, scheduler_id="4715_70", name="sweep"),
        job("slurm-4717-cccccc", "failed", ago=30, scheduler_id="4717"),
        job("slurm-4717-dddddd", ago=20, scheduler_id="4717"),
        job("slurm-471-eeeeee", ago=900, scheduler_id="471"),
    ):
        save(state_dir, each)
    status, out, err = gpuvitals("why", wanted)
    assert (status, out.partition("\n")[0]) == ((0, found) if found else (2, ""))
    assert found or "slurm-4722-aaaaaa (4715_7 sweep, finished)" in err


def test_corrupt_and_newer_reports_are_named_and_skipped_and_stay(gpuvitals, state_dir):
    save(state_dir, job("good"))
    newer = save(state_dir, job("newer", report_version=2))
    reshaped = save(state_dir, job("reshaped", report_version=3) | {"verdict": 7})
    torn = save(state_dir, job("torn"))
    torn.write_text(torn.read_text()[:-500])
    status, out, err = gpuvitals("jobs")
    assert (status, [row.split()[0] for row in out.splitlines()[1:]]) == (0, ["good"])
    assert f"{newer}: its version is 2" in err
    assert f"{reshaped}: its version is 3" in err
    assert f"{torn}: it is corrupt" in err
    assert len(list(torn.parent.iterdir())) == 4


def test_any_damaged_report_is_skipped_or_can_be_shown(state_dir):
    brief = STORED | {"ranks": STORED["ranks"][1:], "timeline": STORED["timeline"][-2:]}
    path = save(state_dir, brief)

    @settings(max_examples=80)
    @given(mutations(brief))
    def check(value):
        path.write_text(json.dumps(value))
        archive = Archive(str(state_dir))
        lines = job_table(archive.jobs())
        if found := archive.report(STORED["job_id"]):
            report = as_dict(found)
            lines += [*explain(report), *report_lines(report), *comparison_lines(report, report)]
        assert all(line.isprintable() for line in lines)

    check()


@pytest.mark.parametrize(
    ("mean_ms", "conclusion"),
    [
        (75, "a step of new takes 25% less time than one of old: 75 ms against 100 ms"),
        (150, "a step of new takes 50% more time than one of old: 150 ms against 100 ms"),
        (101, "a step of new takes about as long as one of old: 101 ms against 100 ms"),
        (None, "new made too few steps to compare its speed"),
    ],
)
def test_a_comparison_says_whether_the_change_helped(gpuvitals, state_dir, mean_ms, conclusion):
    loss = {"cause": "gc", "ranks": [1], "seconds": 9.0, "ratio": 0.3}
    losses = [loss, loss | {"cause": "cpu"}, loss | {"cause": "dataloader", "ratio": 0.014}]
    save(state_dir, job("old", step=STORED["step"] | {"mean_ms": 100}, losses=losses))
    ranks = [rank | {"gc_seconds": 0.0} for rank in STORED["ranks"]]  # It has no wait for a CPU.
    new = {"ranks": ranks, "gpus": [], "losses": [losses[2] | {"ratio": 0.016}]}
    save(state_dir, job("new", step=STORED["step"] | {"mean_ms": mean_ms}, **new))
    lines = gpuvitals("report", "new", "--compare", "old")[1].splitlines()
    assert lines[0] == conclusion
    rows = [" ".join(line.split()) for line in lines]
    assert {"lost to gc 30% 0% -30 points", "energy 83.3 Wh - -"} <= set(rows)
    assert {"lost to cpu 30% - -", "lost to dataloader 1% 2% +1 point"} <= set(rows)
    shown = json.loads(gpuvitals("report", "new", "--compare", "old", "--json")[1])
    assert shown["measures"]["step_mean_ms"] == {"baseline": 100, "job": mean_ms}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("report", "--compare", "4715_7"), "both jobs are"),
        (("report", "--html", "/no/such/folder/page.html"), "--html: cannot write"),
        (("jobs", "--prometheus", "ftp://x"), "--prometheus is not usable"),
        (("jobs", "--prometheus.range", "soon"), "--prometheus.range"),
        (("why", ""), "JOB is empty"),
    ],
)
def test_a_mistake_is_named(gpuvitals, state_dir, words, complaint):
    save(state_dir, STORED)
    status, out, err = gpuvitals(*words)
    assert (status, out, complaint in err) == (2, "", True)


@pytest.mark.slow
def test_the_page_needs_nothing_else_and_names_stay_text(gpuvitals, state_dir, tmp_path):
    text = json.dumps(STORED)
    for name in ("node-a", "pretrain", "decode_image", "H100", STORED["job_id"], "straggler"):
        text = text.replace(name, json.dumps(MARKUP)[1:-1])
    save(state_dir, json.loads(text))
    save(state_dir, job("old"))
    file = tmp_path / "report.html"
    assert gpuvitals("report", "<img", "--compare", "old", "--html", file)[:2] == (0, "")
    assert "\x1b" not in file.read_text() + gpuvitals("report", "<img")[1] + gpuvitals("jobs")[1]
    with chromium() as browser:
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert (requests, page.locator("img, script").count()) == ([file.as_uri()], 0)
        assert page.title().startswith("<img src=x")
        assert "<script>" in page.inner_text("h1")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        boxes = [bar.bounding_box() for bar in page.locator(".chart a").all()]
        assert len(boxes) == len(STORED["timeline"])
        assert [box["x"] for box in boxes] == sorted(box["x"] for box in boxes)
        hung = page.locator("details", has_text="no progress for 39 s")
        hung.locator("summary").click()
        assert "/srv/data.py:88" in hung.inner_text()
