"""`gpuvitals why` and /jobs/<job_id>, on the simulated job."""

import json
import re
import urllib.error

import pytest
from hypothesis import given

from gpuvitals.cli.main import main
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.json_api.records import as_dict
from gpuvitals.json_api.whole_job import decode_detail
from gpuvitals.probe.formats.roster import Node
from gpuvitals.ui.why import MAX_ROWS, explain
from tests.support.exporter import Exporter
from tests.support.mutations import mutations
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo():
    with Exporter(command="demo") as exporter:
        eventually(lambda: exporter.json()["jobs"][0]["verdict"]["state"] == "straggler")
        yield exporter


@pytest.fixture(scope="module")
def job(demo):
    return demo.json(f"/jobs/{demo.json()['jobs'][0]['job_id']}")


def test_the_verdict_leads_and_the_culprit_is_marked_in_the_table(job):
    lines = explain(job)
    assert lines[0] == job["verdict"]["summary"]
    assert lines[1].startswith("SIMULATED job ")
    marked = [int(line.split()[1]) for line in lines if line.startswith("*")]
    assert marked == sorted(job["verdict"]["ranks"]) != []


def test_it_says_what_the_run_has_lost_and_gives_each_piece_of_advice_once(job):
    text = "\n".join(explain(job))
    assert re.search(
        r"So far it has lost \d+% of its training time .*\n"
        r" +\d+% waiting for the loader of rank 4, in decode_image \(data.py:88\)\n +Give .*\n"
        r" +\d+% to Python's garbage collector\n +Call gc.freeze",
        text,
    )
    assert text.count(job["verdict"]["advice"]) == text.count("garbage collector") == 1
    for label in ("Name", "Owner", "Goodput", "Step parts", "Throughput", "Tensor cores"):
        assert f"\n{label}  " in text


def test_a_column_with_no_value_is_left_out(job):
    assert "LOADER" in "".join(explain(job))
    ranks = [rank | {"dataloader_wait": None} for rank in job["ranks"]]
    assert "LOADER" not in "".join(explain(job | {"ranks": ranks}))


def test_the_demo_of_a_hang_shows_like_stacks_once():
    with Exporter("--hang", command="demo") as demo:
        eventually(lambda: demo.json()["jobs"][0]["verdict"]["state"] == "hung")
        lines = explain(demo.json("/jobs/simulated-llm-pretrain"))
    assert "rank 4 (simulated, GPU 4) is stuck" in lines[0]
    assert any(line.startswith("Goodput") and "% hung" in line for line in lines)
    assert not any("samples" in line or "gc.freeze" in line for line in lines)
    assert [line for line in lines if line.startswith("Stack of")] == [
        "Stack of rank 4, innermost first:",
        "Stack of ranks 0-3, 5, innermost first:",
    ]


def test_a_part_of_the_id_selects_the_job(demo, job, capsys):
    assert main(["why", "--url", demo.url, "--json", job["job_id"][1:-1]]) == 0
    assert json.loads(capsys.readouterr().out)["job_id"] == job["job_id"]


def test_an_unknown_job_is_refused_with_those_there_are(demo, job, capsys):
    assert main(["why", "--url", demo.url, "no-such-job"]) == 2
    assert job["job_id"] in capsys.readouterr().err
    with pytest.raises(urllib.error.HTTPError, match="404"):
        demo.get("/jobs/no-such-job")


def test_with_no_job_it_says_how_to_start_one(capsys):
    with Exporter() as exporter:
        assert main(["why", "--url", exporter.url]) == 1
    assert "gpuvitals run" in capsys.readouterr().err


def test_a_large_job_shows_its_culprit_among_a_few_ranks(job):
    ranks = [job["ranks"][0] | {"rank": n, "host": "a\x1b[2J\nb"} for n in range(500)]
    large = job | {"ranks": ranks, "verdict": job["verdict"] | {"ranks": [444]}}
    lines = explain(large)
    assert [line.split()[1] for line in lines if line.startswith("*")] == ["444"]
    assert lines[-1].startswith(f"and {500 - MAX_ROWS} ranks")
    assert all(line.isprintable() for line in lines)
    assert len(explain(large, all_ranks=True)) > 500


def test_any_detail_from_a_peer_is_refused_or_can_be_shown(demo, job):
    valid = demo.json(f"/peer?job={job['job_id']}&detail=1")["detail"]
    valid["ranks"] = valid["ranks"][:1]
    node = Node("a:1", "", (0,))
    absent = dict.fromkeys(signal.key for signal in SIGNALS)
    assert as_dict(decode_detail(valid, node))["ranks"] == [absent | valid["ranks"][0]]
    few_buckets = {"step": [3, 900, [5, 1, 2]]}

    @given(mutations(valid | {"latencies": few_buckets}))
    def check(value):
        try:
            detail = decode_detail(value, node)
        except ValueError:
            return
        assert all(
            line.isprintable() for line in explain(job | {"ranks": as_dict(detail)["ranks"]})
        )

    check()


def test_a_detail_from_another_release_keeps_what_is_known_and_invents_nothing():
    row = {"rank": 0, "process_state": "asleep", "host": "a\x1b", "new": [0] * 9999}
    sent = {"started_at_unix_ms": 1, "ranks": [row, {"rank": 7}], "latencies": {"new": "x"}}
    (rank,) = as_dict(decode_detail(sent, Node("a:1", "", (0,))))["ranks"]
    known = {key: value for key, value in rank.items() if value is not None}
    assert known == {"rank": 0, "process_state": "asleep", "host": "a\N{REPLACEMENT CHARACTER}"}


@pytest.mark.parametrize("row", [{"steps": 2**63}, {"sequence": [{}] * 513}, {"pid": "1"}])
def test_a_detail_that_is_out_of_bounds_is_refused(row):
    sent = {"started_at_unix_ms": 1, "ranks": [{"rank": 0} | row]}
    with pytest.raises(ValueError, match=r"impossible|too long|pid"):
        decode_detail(sent, Node("a:1", "", (0,)))
