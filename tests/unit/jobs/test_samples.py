"""Batches of stack samples on their way through a page, which any user may have written."""

import random

import pytest

from gpuvitals.jobs.pages.reader import PageReader
from gpuvitals.probe.formats import layout, profile
from gpuvitals.probe.formats.profile import Activity
from tests.support.pages import Clock, FakeRank

AUGMENT = (Activity.WORKING, (("/job/train.py", 11, "augment"), ("/job/train.py", 19, "main")))
GOOD = profile.batch({AUGMENT: 4}, at=10**9, steps=7, samples=10)


@pytest.fixture
def ends(tmp_path):
    rank = FakeRank(tmp_path, Clock())
    reader = PageReader(rank.path)
    yield rank.page, reader
    reader.close()
    rank.die()


def test_each_batch_is_read_once_and_in_order(ends):
    page, reader = ends
    page.write_note(profile.THREAD_SLOTS[0], {**GOOD, "at": 3 * 10**9})
    page.write_note(profile.WORKER_SLOTS[-1], GOOD)

    worker, thread = reader.new_batches()
    assert thread == (3.0, False, 7, 10, (AUGMENT,), (4,))
    assert worker.of_worker
    assert reader.new_batches() == []


def test_too_many_stacks_for_a_slot_cost_only_the_rarest(ends):
    page, reader = ends
    rare = {(Activity.WORKING, ((f"/{n}" * 80, n, "layer"),)): 1 for n in range(30)}
    note = profile.batch({**rare, AUGMENT: 5}, at=1, samples=35)
    page.write_note(profile.THREAD_SLOTS[0], note)

    (batch,) = reader.new_batches()
    assert (batch.samples, batch.sites[0], batch.counts[0]) == (35, AUGMENT, 5)
    assert 1 < len(batch.sites) < 31


def test_names_lose_their_control_codes(ends):
    page, reader = ends
    page.write_note(profile.THREAD_SLOTS[0], {**GOOD, "names": ["a\x1b[2J.py", "b\n", "c"]})
    file, _, function = reader.new_batches()[0].sites[0].frames[0]
    assert (file + function).isprintable()


@pytest.mark.parametrize(
    "change",
    [
        {"samples": 3},
        {"samples": 0, "stacks": []},
        {"names": []},
        {"names": ["\ud800", "b", "c"]},
        {"at": -1},
        {"stacks": [[1, 99, []]]},
        {"stacks": [[-1, 0, []]]},
        {"stacks": [[1, 0, [[0, -1, 0]]]]},
        {"stacks": [[1, 0, [[0, 1, 0]] * 7]]},
    ],
    ids=str,
)
def test_an_impossible_batch_costs_only_itself(ends, change):
    page, reader = ends
    page.write_note(profile.THREAD_SLOTS[0], {**GOOD, **change})
    page.write_note(profile.THREAD_SLOTS[1], GOOD)
    assert [batch.samples for batch in reader.new_batches()] == [10]
    assert reader.read().text.identity.rank == 0


def test_a_batch_that_is_being_written_is_read_once_it_is_whole(ends):
    page, reader = ends
    slot, chance = profile.WORKER_SLOTS[0], random.Random(0)
    for _ in range(50):
        page.write_note(slot, GOOD)
        page.words[slot.offset + chance.randrange(len(layout.pack_note(GOOD)) // 8)] ^= 1
        assert reader.new_batches() == []
    page.write_note(slot, GOOD)
    assert len(reader.new_batches()) == 1
