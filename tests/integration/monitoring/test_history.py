"""The dashboards on the morning after: two clusters' past, written into a real Prometheus."""

import subprocess
import time

import pytest

from tests.integration.monitoring.shipped import DASHBOARDS, Viewer, panel_titled
from tests.support.prometheus import Prometheus
from tests.support.tools import require_tool

pytestmark = pytest.mark.slow

MINUTES = 100
STATES = ("healthy", "slow", "straggler", "hung", "failed", "cancelled", "finished")


def series(name, minutes, value=1, /, cluster="east", **labels):
    spelled = ",".join(f'{key}="{text}"' for key, text in {"cluster": cluster, **labels}.items())
    return [(f"{name}{{{spelled}}}", minute, value) for minute in range(*minutes)]


def verdict(job_id, state, minutes, culprit=None, node="a", cluster="east"):
    job = {"job_id": job_id, "instance": node, "cluster": cluster}
    for each in STATES:
        yield from series("gpuvitals_job_state", minutes, int(each == state), state=each, **job)
    if culprit:
        yield from series("gpuvitals_job_culprit_info", minutes, **culprit, **job)


def rank(job_id, minutes, ended_at=None, number=0, node="a", cluster="east"):
    job = {"job_id": job_id, "instance": node, "cluster": cluster}
    first, last = minutes
    names = {"name": f"{job_id}-name", "account": "physics", "scheduler_id": "4711"}
    if number == 0:
        yield from series("gpuvitals_job_info", minutes, **names, **job)
    yield from series("gpuvitals_rank_info", minutes, rank=number, user="ada", **job)
    yield from series("gpuvitals_rank_up", (first, ended_at or last), 1, rank=number, **job)
    yield from series("gpuvitals_rank_up", (ended_at or last, last), 0, rank=number, **job)


def history():
    late = {"rank": 0, "cause": "gc"}
    for cluster in ("east", "west"):
        yield from series("gpuvitals_build_info", (0, MINUTES), cluster=cluster, instance="a")
        yield from series("gpuvitals_simulated", (0, MINUTES), 0, cluster=cluster, instance="a")
    # Another node takes over this job's verdict, and the first one exports its rank for longer.
    yield from rank("crashed", (0, 38), ended_at=30)
    yield from rank("crashed", (0, 35), ended_at=30, number=1, node="b")
    yield from verdict("crashed", "straggler", (0, 10), late)
    yield from verdict("crashed", "healthy", (10, 30), node="b")
    yield from verdict("crashed", "failed", (30, 35), {"rank": 1, "cause": "exited"}, node="b")
    yield from rank("recovered", (0, MINUTES))
    yield from verdict("recovered", "straggler", (0, 50), late)
    yield from verdict("recovered", "healthy", (50, MINUTES))
    yield from rank("unjudged", (0, MINUTES))
    yield from verdict("unjudged", "healthy", (0, 50))
    yield from rank("stuck", (0, MINUTES), cluster="west")
    yield from verdict("stuck", "hung", (0, MINUTES), cluster="west")
    # This one's exporter has only the lean set of collectors.
    yield from series("gpuvitals_job_start_timestamp_seconds", (0, MINUTES), job_id="lean")
    yield from verdict("lean", "slow", (0, MINUTES))

    # With no staleness marker, each series stands for five more minutes.
    ada, pods = {"team": "physics", "user": "ada"}, {"team": "speech", "cluster": "west"}
    lost = "team_user_cause:gpuvitals_lost_gpus:rate5m"
    yield from series("team_user:gpuvitals_held_gpus:sum", (10, 66), 8, **ada)
    yield from series("team_user:gpuvitals_idle_gpus:sum", (10, 36), 4, **ada)
    yield from series(lost, (10, 66), 1, cause="gc", **ada)
    yield from series("team_user:gpuvitals_held_gpus:sum", (10, 66), 6, **pods)
    yield from series(lost, (10, 66), 5, cause="hung", **pods)


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    start = int(time.time()) // 7200 * 7200 - 7200
    samples = (f"{name} {value} {start + 60 * at + 7}\n" for name, at, value in sorted(history()))
    (folder / "history").write_text("".join(samples) + "# EOF\n")
    backfill = ["tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data"]
    subprocess.run([require_tool("promtool"), *backfill], check=True, capture_output=True)
    with Prometheus(folder) as prometheus:

        def run(name, title, label, column=0, step=60, **chosen):
            window = {"span": 60 * MINUTES, "step": step, "rate_interval": 240}
            view = Viewer(prometheus, DASHBOARDS[name], start + 60 * MINUTES, **window, **chosen)
            rows = view.run(panel_titled(name, title)["targets"][column])
            assert len({labels.get(label) for labels, _ in rows}) == len(rows)
            return {labels.get(label): value for labels, (value,) in rows}

        yield run


def test_a_job_that_has_gone_shows_its_last_verdict_and_its_ranks(shown):
    job = {"job_id": "crashed"}
    assert shown("job", "Verdict", "state", **job).keys() == {"failed"}
    assert shown("job", "Culprit", "text", **job).keys() == {"rank 1: exited"}
    assert shown("job", "Ranks", "instance", **job) == {"a": 0, "b": 0}
    assert shown("job", "Job", "name", **job).keys() == {"crashed-name"}
    assert shown("job", "Data", None, **job) == {None: 0}


def test_a_running_job_shows_no_old_verdict(shown):
    assert shown("job", "Verdict", "state", job_id="recovered").keys() == {"healthy"}
    assert shown("job", "Culprit", "text", job_id="recovered").keys() == {"none"}
    assert shown("job", "Verdict", "state", job_id="unjudged") == {}


def test_jobs_are_listed_worst_first_with_their_names_and_owners(shown):
    panel = panel_titled("fleet", "Jobs")
    assert panel["options"]["sortBy"][0] == {"displayName": "State", "desc": True}
    settings = (each for o in panel["fieldConfig"]["overrides"] for each in o["properties"])
    ((words,),) = (setting["value"] for setting in settings if setting["id"] == "mappings")
    states = shown("fleet", "Jobs", "name")
    worst_first = sorted(states, key=states.get, reverse=True)
    assert [(name, words["options"][f"{states[name]:.0f}"]["text"]) for name in worst_first] == [
        ("stuck-name", "hung"),
        ("crashed-name", "failed"),
        (None, "slow"),
        ("recovered-name", "healthy"),
        ("unjudged-name", "no verdict"),
    ]
    assert shown("fleet", "Jobs", "user", cluster="west").keys() == {"ada"}
    assert shown("node", "Jobs", "job_id", node="b").keys() == {"crashed"}


@pytest.mark.parametrize("step", [15, 60, 300])
def test_gpu_hours_add_up_whatever_the_step(shown, step):
    def hours(*panel, **chosen):
        return pytest.approx(shown("waste", *panel, step=step, **chosen))

    assert hours("Held", None) == {None: 14}
    assert hours("Held", None, cluster="west") == {None: 6}
    assert hours("Lost", None, team="physics") == {None: 1}
    assert hours("By team", "team") == {"physics": 3, "speech": 5}
    assert hours("By user", "user") == {"ada": 3, "none": 5}
    assert hours("Lost by cause", "cause") == {"gc": 1, "hung": 5}
