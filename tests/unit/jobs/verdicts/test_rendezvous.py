"""Jobs whose ranks have not all joined, as states and as pages."""

import base64

import pytest

from gpuvitals.jobs.verdicts.judge import judge
from gpuvitals.jobs.verdicts.state import Frame
from gpuvitals.probe.formats import layout, roster
from gpuvitals.probe.page import PageWriter
from tests.support.rank_states import group, said, stalled

DOWNLOADING = (Frame("/a/train.py", 7, "download"),)


def joining(rank, idle=60, **fields):
    return stalled(rank, steps=0, idle=idle, joined="joining", **fields)


def absent(rank, idle=60, **fields):
    return stalled(rank, steps=0, idle=idle, joined="no", stack=DOWNLOADING, **fields)


def test_before_the_threshold_it_says_who_is_awaited_and_where():
    verdict = judge([joining(0, 59), absent(1, 59)], 2).verdict
    assert verdict.state == "starting"
    assert "waiting for rank 1 to join: rank 1 is in download (train.py:7)" in verdict.summary
    assert said(judge([joining(0), absent(1)], 2)) == ("hung", (1,), "rendezvous")


def test_a_rank_may_prepare_its_data_before_it_joins():
    assert said(judge([joining(0, 900), absent(1, 900, work_ages={"io": 1})], 2))[0] == "starting"


def test_nobody_is_absent_while_nobody_waits():
    assert said(judge([absent(0, 9999), absent(1, 9999)], 2))[0] == "starting"


def test_on_nccl_the_others_wait_in_their_first_collective():
    waiting = stalled(0, group((0, 1), 1, 0), steps=0, joined="yes")
    assert said(judge([waiting, absent(1)], 2)) == ("hung", (1,), "rendezvous")
    alone = stalled(0, group((0, 1), 1, 0), steps=0, joined="yes", idle=300)
    assert said(judge([alone], 2, unarrived=(1,))) == ("hung", (1,), "rendezvous")


def test_ranks_out_of_sight_are_named_only_if_the_store_has_not_heard_from_them():
    ranks = [joining(0, 300), joining(1, 300)]
    assert said(judge(ranks, 4, unarrived=(3,))) == ("hung", (3,), "rendezvous")
    assert said(judge(ranks, 4)) == ("hung", (), "rendezvous")
    assert said(judge([joining(0, 299)], 2, unarrived=(1,)))[0] == "starting"


def test_a_rank_that_is_not_watched_is_not_absent_from_a_job_that_has_run():
    waiting = stalled(0, group((0, 1), 10, 9), idle=9999, joined="yes")
    assert said(judge([waiting], 2, unarrived=(1,))) == ("hung", (), "unknown")


def test_ranks_that_have_all_come_and_cannot_connect_blame_nobody():
    judgement = judge([joining(0, 300), joining(1, 300)], 2)
    assert said(judgement) == ("hung", (), "rendezvous")
    assert "GLOO_SOCKET_IFNAME" in judgement.verdict.advice


def test_the_timeout_of_those_who_waited_names_the_absent_rank():
    death = {"life": "crashed", "error": "DistStoreError", "ended_seconds": 1}
    ranks = [joining(0, 601, **death), absent(1, 601)]
    assert said(judge(ranks, 2)) == ("failed", (1,), "rendezvous")


def test_a_rank_that_crashes_before_it_joins_is_the_first_to_fail():
    crashed = absent(1, life="crashed", error="ImportError", ended_seconds=1)
    assert said(judge([joining(0), crashed], 2)) == ("failed", (1,), "exited")


@pytest.fixture
def early_page(bench):
    pages = []

    def write(rank, joined, job_id="job", awaited=False):
        identity = {"rank": rank, "world_size": 2, "joined": joined, "session_at": layout.UNKNOWN}
        identity["start_ticks"] = 10**9 + len(pages)
        pages.append(PageWriter(str(bench.folder), identity, bench.clock.ns))
        listed = roster.encode(roster.Roster()) if awaited else b""
        note = {"job_id": job_id, "roster": base64.b64encode(listed).decode()}
        pages[-1].write_note(layout.RENDEZVOUS, note)
        return pages[-1]

    yield write
    for page in pages:
        page.close()


def test_candidates_become_a_job_only_once_a_rank_has_waited_for_a_while(bench, early_page):
    early_page(0, "no")
    early_page(0, "no", job_id="")
    assert bench.sample(after=600).jobs == ()
    early_page(1, "joining")
    assert bench.sample(after=29).jobs == ()
    (job,) = bench.sample(after=2).jobs
    assert [rank.state.joined for rank in job.ranks] == ["no", "joining"]


def test_a_candidate_gives_way_to_the_real_rank_and_is_no_conflict(bench, early_page):
    early_page(0, "no", awaited=True)
    early_page(0, "no", awaited=True)
    assert bench.only_rank().state.joined == "no"
    bench.rank(world_size=2).step()
    training = bench.sample()
    assert [rank.state.steps for rank in training.jobs[0].ranks] == [2]
    assert training.pages_skipped["conflict"] == 0


def test_a_candidate_that_ends_cleanly_was_no_rank(bench, early_page):
    early_page(0, "no", awaited=True).exited(0, bench.clock.ns)
    assert bench.sample().jobs == ()
