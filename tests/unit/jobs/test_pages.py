"""Bad pages are skipped and counted, and never take a good one with them."""

import contextlib
import functools
import gzip
import json
import os
import struct
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvitals.collectors.job import JobCollector
from gpuvitals.collectors.probe import ProbeCollector
from gpuvitals.collectors.rank import RankCollector
from gpuvitals.collectors.rank_memory import RankMemoryCollector
from gpuvitals.devices.model import AVAILABLE, Driver
from gpuvitals.jobs.pages import registry, version1
from gpuvitals.jobs.pages.reader import RECENT_STEPS, PageReader
from gpuvitals.json_api.jobs import training_json
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import PAGE_BYTES, WORD, Header, Series
from gpuvitals.sampling.snapshot import Snapshot
from tests.support.pages import Bench

# Each was written once, by the probe of its format. Never regenerate one: jobs outlive upgrades.
PAGES = {
    version: gzip.decompress((Path(__file__).parent / f"version-{version}.page.gz").read_bytes())
    for version in range(1, layout.VERSION + 1)
}
REGIONS = {1: version1.REGIONS, 2: layout.VERSION_2_REGIONS, 3: layout.REGIONS}
CURRENT = PAGES[layout.VERSION]
NOTES = ("identity", "catalogue", "parts", "stack", "rendezvous")
FOREVER = 1e12


def with_words(data, changes):
    data = bytearray(data)
    for word, value in changes:
        struct.pack_into("<q", data, word * WORD, value)
    return bytes(data)


def with_note(data, note, text):
    packed = layout.NOTE_HEAD.pack(len(text), zlib.crc32(text)) + text
    return data[: note.offset * WORD] + packed + data[note.offset * WORD + len(packed) :]


def note_of(note, page=CURRENT):
    length, _ = layout.NOTE_HEAD.unpack_from(page, note.offset * WORD)
    return json.loads(page[note.offset * WORD + layout.NOTE_HEAD.size :][:length])


def skipped(training):
    return {reason: count for reason, count in training.pages_skipped.items() if count}


@pytest.mark.parametrize("version", PAGES)
def test_the_timed_steps_of_every_version_are_read_once(tmp_path, version):
    (tmp_path / "old.page").write_bytes(PAGES[version])
    with contextlib.closing(PageReader(str(tmp_path / "old.page"))) as reader:
        steps = reader.new_steps(reader.read())
        assert reader.new_steps(reader.read()) == []
    assert [step.number for step in steps] == list(range(202 - RECENT_STEPS, 202))
    assert steps[-1][1:] == (100_000_000, 10_000_000, 20_000_000, {0: (20_000_000, 1000)}, 0)


@pytest.mark.parametrize("version", PAGES)
def test_the_totals_of_steps_are_read_once_where_a_version_has_them(tmp_path, version):
    (tmp_path / "old.page").write_bytes(PAGES[version])
    with contextlib.closing(PageReader(str(tmp_path / "old.page"))) as reader:
        totals, again = (reader.new_totals(reader.read()) for _ in range(2))
    parts = (100_000_000, 10_000_000, 7_500_000, 1_000_000, 0, 0, 0, 3)
    expected = ([(number, *parts) for number in range(2, 202)], [])
    assert (totals, again) == (expected if version >= 3 else (None, None))


@pytest.mark.parametrize("version", PAGES)
def test_a_page_of_every_version_still_opens(bench, version):
    (bench.folder / "old.page").write_bytes(PAGES[version])
    bench.restart(job_retention=FOREVER, latency_window=FOREVER)
    (job,) = training_json(bench.sample())["jobs"]
    (rank,) = job["ranks"]
    assert job["job_id"] == f"v{version}"
    assert (job["world_size"], rank["rank"], rank["steps"]) == (4, 2, 201)
    assert (rank["process_state"], rank["host"], rank["uuid"]) == ("crashed", "node-a", "GPU-a")
    medians = [rank[name]["p50_ms"] for name in ("step", "dataloader_wait", "all_reduce")]
    assert medians == pytest.approx([100, 10, 20], rel=0.01)
    assert rank["cuda_launch"]["p50_ms"] == pytest.approx(0.004, rel=0.01)
    assert rank["breakdown"] == {"dataloader": 0.1, "collective": 0.2, "compute": 0.7}
    assert rank["collectives"][0]["bytes"] == 200_000
    assert (rank["memory"][0]["peak_bytes"], rank["out_of_memory_events"]) == (3000, 1)
    assert rank["probe"]["parts"] == [
        {"part": "cupti", "status": "failed", "reason": "no compiler"}
    ]


BAD_CONTENTS = {
    "empty": (b"", "truncated"),
    "cut short": (CURRENT[:5000], "truncated"),
    "too long": (CURRENT + b"\0", "oversized"),
    "zeros": (bytes(PAGE_BYTES), "corrupt"),
    "newer": (with_words(CURRENT, [(Header.VERSION, layout.VERSION + 1)]), "newer_version"),
    "newer and larger": (
        with_words(CURRENT, [(Header.VERSION, layout.VERSION + 1)]) * 2,
        "newer_version",
    ),
    "negative steps": (with_words(CURRENT, [(Header.STEPS, -1)]), "corrupt"),
    "wild buckets": (with_words(CURRENT, [(layout.SERIES_AT + Series.HIGH, 2**40)]), "corrupt"),
    "bad checksum": (with_words(CURRENT, [(layout.IDENTITY.offset + 2, 7)]), "corrupt"),
    "deep nesting": (with_note(CURRENT, layout.RENDEZVOUS, b"[" * 100_000), "corrupt"),
    "huge number": (with_note(CURRENT, layout.RENDEZVOUS, b"9" * 100_000), "corrupt"),
    "rank outside the job": (
        with_note(
            CURRENT, layout.IDENTITY, json.dumps(note_of(layout.IDENTITY) | {"rank": 4}).encode()
        ),
        "corrupt",
    ),
}


def assert_skipped_once(bench, reason):
    bench.rank(job_id="good")
    for _ in range(3):
        training = bench.sample(after=registry.RETRY_AFTER)
        assert [job.job_id for job in training.jobs] == ["good"]
        assert skipped(training) == {reason: 1}


@pytest.mark.parametrize("name", BAD_CONTENTS)
def test_bad_contents_are_skipped_and_counted_once(bench, name):
    contents, reason = BAD_CONTENTS[name]
    (bench.folder / "bad.page").write_bytes(contents)
    assert_skipped_once(bench, reason)
    assert (bench.folder / "bad.page").exists()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (os.symlink, "linked"),
        (os.link, "linked"),
        (lambda _, path: os.mkfifo(path), "not_a_file"),
        (lambda _, path: os.mkdir(path), "not_a_file"),
    ],
)
def test_only_plain_files_are_opened(bench, tmp_path, make, reason):
    (tmp_path / "elsewhere").write_bytes(CURRENT)
    make(tmp_path / "elsewhere", bench.folder / "bad.page")
    assert_skipped_once(bench, reason)


def test_a_terabyte_is_refused_unread(bench):
    (bench.folder / "bad.page").write_bytes(CURRENT)
    os.truncate(bench.folder / "bad.page", 2**40)
    assert_skipped_once(bench, "oversized")


def test_a_page_that_is_truncated_while_open_is_dropped(bench):
    rank = bench.rank().step()
    assert bench.sample().pages == 1
    os.truncate(rank.path, 100)
    training = bench.sample()
    assert (training.jobs, skipped(training)) == ((), {"truncated": 1})


def test_a_page_whose_counts_fall_is_dropped(bench):
    rank = bench.rank().step(times=3)
    bench.sample()
    rank.page.series("step").words[Series.COUNT] = 1
    training = bench.sample()
    assert (training.jobs, skipped(training)) == ((), {"corrupt": 1})


def test_a_note_caught_half_written_keeps_its_last_value(bench):
    rank = bench.rank()
    rank.page.set_part("launch", "on")
    bench.sample()
    rank.page.set_part("launch", "failed", "the driver refused")
    rank.page.words[layout.PARTS.offset + 2] ^= 1
    assert bench.only_rank().parts[0].status == "on"
    rank.page.set_part("launch", "failed", "it refused again")
    assert bench.only_rank().parts[0].status == "failed"


def test_past_the_limit_ended_pages_make_room_and_then_new_ones_wait(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_PAGES", 2)
    bench.restart()
    bench.rank(job_id="ended").finish()
    first = bench.rank(job_id="first")
    bench.sample()
    bench.rank(job_id="second")
    assert [job.job_id for job in bench.sample().jobs] == ["first", "second"]
    third = bench.rank(job_id="third")
    assert skipped(bench.sample()) == {"limit": 1, "evicted": 1}
    third.lock_again()
    first.finish()
    bench.sample()
    assert [job.job_id for job in bench.sample(registry.RETRY_AFTER).jobs] == ["second", "third"]


def test_no_descriptor_outlives_its_rank_or_a_bad_page(bench):
    def open_pages():
        targets = []
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        return sorted(target for target in targets if target.startswith(str(bench.folder)))

    for name, (contents, _) in BAD_CONTENTS.items():
        (bench.folder / f"{name}.page").write_bytes(contents)
    bench.rank().finish()
    writers_own = open_pages()
    assert bench.sample().pages == 1
    assert open_pages() == writers_own


def assert_survives(folder, data):
    """The page is either shown, in every view, or counted."""
    with contextlib.closing(Bench(folder)) as bench:
        bench.restart(job_retention=FOREVER, latency_window=FOREVER)
        (folder / "fuzzed.page").write_bytes(data)
        training = bench.sample()
    assert training.pages + sum(training.pages_skipped.values()) == 1
    json.dumps(training_json(training), allow_nan=False, ensure_ascii=False).encode()
    snapshot = Snapshot(0, False, Driver(AVAILABLE), training=training)
    for collector in (RankCollector, RankMemoryCollector, JobCollector, ProbeCollector):
        samples = [s for family in collector(lambda: snapshot).collect() for s in family.samples]
        assert all(sample.value >= 0 for sample in samples)
        assert len({(s.name, *s.labels.items()) for s in samples}) == len(samples)


@functools.cache
def words(version):
    in_use = [i for i, word in enumerate(memoryview(PAGES[version]).cast("q")) if word]
    return (
        st.integers(2, layout.HEADER_WORDS)
        | st.sampled_from([word for word in in_use if word < REGIONS[version].ring_at])
        | st.sampled_from([word for word in in_use if word >= REGIONS[version].series_at])
        | st.sampled_from(in_use)
    )


numbers = st.sampled_from([0, 1, -1, 2**63 - 1, -(2**63)]) | st.integers(-(2**63), 2**63 - 1)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(version=st.sampled_from(list(PAGES)), data=st.data())
def test_fuzzed_numbers(tmp_path, version, data):
    changes = data.draw(st.lists(st.tuples(words(version), numbers), min_size=1, max_size=4))
    assert_survives(tmp_path, with_words(PAGES[version], changes))


def places_in(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield value, key
        if isinstance(child, dict | list):
            yield from places_in(child)


@settings(max_examples=200)
@given(version=st.sampled_from(list(PAGES)), name=st.sampled_from(NOTES), data=st.data())
def test_fuzzed_notes_with_good_checksums(tmp_path, version, name, data):
    note = getattr(REGIONS[version], name)
    contents = note_of(note, PAGES[version])
    places = list(places_in(contents))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = data.draw(values)
    assert_survives(tmp_path, with_note(PAGES[version], note, json.dumps(contents).encode()))
