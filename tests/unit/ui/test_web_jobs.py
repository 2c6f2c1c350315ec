"""Running and ended jobs on the web UI's page, in headless Chromium."""

import time

import pytest

from gpuvitals.ui.formatters import LEVELS
from tests.support.exporter import Exporter
from tests.support.reports import save, stored_report
from tests.support.standin import StandIn
from tests.support.waiting import eventually
from tests.unit.ui.doubles import HOSTILE, Scripted
from tests.unit.ui.pages import PHONE, fits_the_screen, is_on_the_first_screen, job_like, text

pytestmark = pytest.mark.slow


@pytest.fixture
def job(snapshot):
    return snapshot["jobs"][0]


@pytest.fixture
def server(demo, snapshot):
    with Scripted(demo, snapshot) as server:
        server.snapshot["node"]["health"] |= {"state": "ok", "reasons": []}
        yield server


def card(page, name):
    return page.locator(f".job:has(h2:text-is('{name}'))")


def test_a_slow_job_says_its_cost_place_and_advice_and_where_its_time_went(server, job, visit):
    place = {"file": "/srv/data.py", "line": 88, "function": "decode"}
    slow = job_like(job, "a", "slow", size=4, lost_ratio=0.38, location=place, advice="Run `ls`.")
    slow["ranks"] = [rank | {"uuid": f"GPU-{rank['rank']}"} for rank in slow["ranks"]]
    slow |= {
        "losses": [
            {"cause": "dataloader", "ranks": [2, 3], "seconds": 310, "ratio": 0.31},
            {"cause": "cosmic_rays", "ranks": [], "seconds": 70, "ratio": 0.07},
            {"cause": "gc", "ranks": [], "seconds": 1, "ratio": 0.001},
        ],
        "time_seconds": {"startup": 25, "training": 75, "hung": 0},
        "goodput_ratio": 0.75,
        "step_parts": {"forward": 0.3, "backward": 0.6, "optimizer": 0.1},
        "tokens_per_second": 194_040,
        "samples_per_second": None,
        "tensor_active_ratio": 0.52,
        "step": job["step"] | {"p50_ms": 250},
    }
    server.snapshot["jobs"] = [slow]
    page = visit(server.url)
    assert page.title().startswith("Slow")
    assert text(page, ".answers") == (
        "Cost 38% of its time, or 1.5 of 4 GPUs Where decode (data.py:88) Try Run ls."
    )
    assert text(page, ".losses tbody") == (
        "Waiting for batches ranks 2\N{EN DASH}3 5.2 min 31% Cosmic rays 70 s 7%"
    )
    assert text(page, ".figures") == (
        "Median step 250 ms Goodput 75% Tokens a second 194K Tensor cores active 52%"
    )
    page.get_by_role("button", name="Time and latencies").click()
    page.wait_for_selector(".accounts")
    assert text(page, ".activities tbody") == "Startup 25 s 25% Training 75 s 75%"
    assert text(page, ".step-parts tbody") == "Forward 30% Backward 60% Optimizer 10%"
    assert "Garbage collection 1.0 s <1%" in text(page, ".accounts")


def test_a_job_with_no_loader_shows_no_loader_wait(server, job, visit):
    plain = job_like(job, "a", "healthy") | {"dataloader_wait": None, "losses": []}
    for rank in plain["ranks"]:
        rank["breakdown"]["dataloader"] = None
    server.snapshot["jobs"] = [plain]
    page = visit(server.url)
    page.get_by_role("button", name="Time and latencies").click()
    page.wait_for_selector(".latencies")
    assert "loader" not in text(page, ".job").lower()
    assert "Collectives" in text(page, ".legend")


def test_every_state_has_the_terminals_level_and_order_and_a_new_one_is_unknown(server, job, visit):
    server.snapshot["jobs"] = [job_like(job, state, state) for state in reversed(LEVELS)]
    server.snapshot["jobs"].append(job_like(job, "new", "constructor", cause="new_cause"))
    page = visit(server.url)
    names = page.locator(".job h2").all_inner_texts()
    assert [name for name in names if name != "new"] == list(LEVELS)
    for state, level in LEVELS.items():
        label = card(page, state).locator(f".about .status.{level}").inner_text()
        assert label == ("No verdict" if state == "unknown" else state.title())
    assert "No verdict" in card(page, "new").locator(".about .status.unknown").inner_text()
    assert "It is constructor." in card(page, "new").inner_text()


def test_a_hung_job_that_dies_still_leads_and_is_announced(server, job, visit):
    well = job_like(job, "well", "healthy")
    server.snapshot["jobs"] = [well, job_like(job, "ill", "hung")]
    page = visit(server.url)
    assert page.get_by_role("status").text_content() == "Node OK. ill: Hung. well: Healthy."
    ended = {"running": False, "ended_at_unix_ms": time.time() * 1000}
    done = job_like(job, "done", "finished") | ended
    server.snapshot["jobs"] = [done, well, job_like(job, "ill", "failed") | ended]
    page.wait_for_selector(".job.ended")
    assert page.locator(".job h2").all_inner_texts() == ["ill", "well", "done"]
    assert page.title().startswith("Failed")
    assert "ill: Failed" in page.get_by_role("status").text_content()


def test_folding_and_focus_follow_a_job_that_changes_places(server, job, visit):
    def show(**states):
        server.snapshot["jobs"] = [job_like(job, n, state, size=64) for n, state in states.items()]

    def ranks(name):
        return card(page, name).locator(".rank").count()

    show(a="healthy", b="slow")
    page = visit(server.url)
    card(page, "b").get_by_role("button", name="Show all 64 ranks").press("Enter")
    eventually(lambda: (ranks("a"), ranks("b")) == (0, 64))
    show(a="hung", b="slow")
    eventually(lambda: text(page, ".job h2") == "a b")
    assert (ranks("a"), ranks("b")) == (0, 64)
    page.keyboard.press("Enter")  # The focus is still on that button.
    eventually(lambda: ranks("b") == 8)
    card(page, "b").get_by_role("button", name="Details").click()
    show(a="healthy", b="hung")
    eventually(lambda: text(page, ".job h2") == "b a")
    assert ranks("b") == 0
    page.keyboard.press("Enter")  # The card with the focus is the one that has moved.
    eventually(lambda: ranks("b") == 8)


def test_a_hang_shows_how_far_each_rank_got_and_every_stack(server, job, visit):
    def group(ranks, count, function):
        frames = [{"file": "a.py", "line": 1, "function": name} for name in (function, "main")]
        return {"ranks": ranks, "count": count, "stack": frames}

    stacks = [group([1], 1, "load"), group([2], 1, "barrier"), group([0, 3, 4], 2000, "reduce")]
    hung = job_like(job, "a", "hung", size=3, culprits=[1], stacks=stacks)
    for rank in hung["ranks"]:
        behind = rank["rank"] == 1
        numbers = {"0": 5, "7": 1650 if behind else 1651}
        rank["sequence"] = [{"group": name, "enqueued": n} for name, n in numbers.items()]
        rank |= {"process_state": "stopped", "phase": "dataloader", "steps": 41} if behind else {}
    server.snapshot["jobs"] = [hung]
    page = visit(server.url)
    culprit = text(page, ".rank.culprit")
    assert "in its loader · 41 steps done · collective 1,650 of group 7" in culprit
    assert culprit.endswith("stopped")
    assert page.locator(".stack-group .status").all_inner_texts() == ["Rank 1"]
    assert text(page, ".stack-group:last-child") == (
        "Ranks 0, 3\N{EN DASH}4 and 1,997 more 2 frames a.py:1 in reduce"
    )
    page.locator(".stack-group:last-child button").click()
    eventually(lambda: text(page, ".stack").count("in main") == 3)


def test_on_a_phone_two_big_jobs_both_answer_on_the_first_screen(server, job, visit):
    verdict = {"size": 64, "culprits": [41], "lost_ratio": 0.2, "advice": job["verdict"]["advice"]}
    server.snapshot["jobs"] = [job_like(job, s, s, **verdict) for s in ("straggler", "hung")]
    page = visit(server.url, **PHONE)
    assert page.locator(".answers").count() == 2
    assert is_on_the_first_screen(page, ".answers")


def test_ended_jobs_are_listed_with_names_and_owners_and_open_to_their_reports(tmp_path, visit):
    workload = {"kind": "slurm", "id": "4715_7", "name": HOSTILE, "account": "lab", "user": "ada"}
    now = round(time.time() * 1000)
    for age in range(7):
        times = {"ended_at_unix_ms": now - age, "updated_at_unix_ms": now - age}
        save(tmp_path, stored_report(job_id=f"a/b?{age}#%", workload=workload, **times))
    save(tmp_path, stored_report(job_id="torn")).write_text("{")
    env = StandIn(tmp_path, gpus=0).env
    with Exporter("--cuda.memory=off", f"--state-dir={tmp_path}", env=env) as exporter:
        page = visit(exporter.url, **PHONE)
        page.wait_for_selector(".report")
        latest = page.locator(".report").first
        assert page.locator(".report").count() == 5
        assert latest.locator("h3").text_content() == HOSTILE
        assert "ada · lab · slurm 4715_7 · a/b?0#% · 2 ranks" in latest.inner_text()
        assert "could not be read" in text(page, ".reports")
        latest.get_by_role("button", name="Report").click()
        page.wait_for_selector(".timeline")
        assert text(page, ".timeline .status").startswith("Healthy Straggler Healthy")
        assert "decode_image (data.py:88)" in text(page, ".answers")
        assert "data.py:88 in decode_image" in text(page, ".stack")
        assert fits_the_screen(page)
        page.get_by_role("button", name="Show all 7").click()
        eventually(lambda: page.locator(".report").count() == 7)
