import fcntl
import gc
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.probe import stacks
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import UNKNOWN, Series, TimedStep
from gpuvitals.probe.page import Histogram, PageWriter
from gpuvitals.probe.parts import Parts
from tests.support.page_decoder import Page
from tests.support.tools import require_root, require_tool

OPEN_A_PAGE = "import sys; from gpuvitals.probe.page import PageWriter as P; P(sys.argv[1], {}, 0)"
durations = st.floats(math.log(100), math.log(1e13)).map(lambda log: round(math.exp(log)))


@pytest.fixture
def writer(tmp_path):
    writer = PageWriter(str(tmp_path), {"rank": 0}, 0)
    yield writer
    writer.close()


def read(writer):
    return Page(Path(writer.path).read_bytes())


def recorded(values):
    words = memoryview(bytearray(layout.SERIES_WORDS * layout.WORD)).cast("q")
    histogram = Histogram(words)
    for value in values:
        histogram.record(value)
    return words, [i for i, count in enumerate(words[Series.BUCKETS :]) for _ in range(count)]


@given(st.lists(durations, min_size=1))
def test_every_duration_comes_back_within_one_percent(values):
    words, buckets = recorded(values)
    seconds = [layout.bucket_seconds(bucket) for bucket in buckets]
    assert seconds == pytest.approx([value / 1e9 for value in sorted(values)], rel=0.01, abs=0)
    assert buckets == sorted(map(layout.bucket_of, values))
    assert (words[Series.COUNT], words[Series.SUM]) == (len(values), sum(values))
    assert (words[Series.LOW], words[Series.HIGH]) == (buckets[0], buckets[-1])


def test_durations_out_of_range_count_in_the_outer_buckets():
    assert recorded([0, 1, 10**18])[1] == [0, 0, layout.BUCKET_COUNT - 1]


@given(st.sets(st.integers(0, 40)))
def test_runs_hold_exactly_the_ranks(ranks):
    assert [rank for run in layout.rank_runs(ranks) for rank in range(*run)] == sorted(ranks)


def test_a_regular_group_of_thousands_is_one_run():
    assert layout.rank_runs(range(3, 16384, 8)) == [[3, 16380, 8]]


def test_past_each_limit_things_are_dropped_and_counted(writer):
    slots = [writer.add_group(str(n), [0], "gloo") for n in range(layout.MAX_GROUPS + 1)]
    for n in range(layout.MAX_SERIES):
        writer.series("cuda_launch", method=str(n)).record(1000)
    page = read(writer)
    assert slots[-1] == UNKNOWN
    assert (len(page.groups), len(page.all_series)) == (layout.MAX_GROUPS, layout.MAX_SERIES)
    assert page.header["dropped"] == 3


def test_a_group_too_irregular_to_describe_is_dropped(writer):
    assert writer.add_group("0", [n * n for n in range(5000)], "gloo") == UNKNOWN
    assert writer.add_group("1", [0], "gloo") == 0


def test_the_ring_keeps_the_newest_timed_steps_however_rare_they_are(writer):
    numbers = range(1000, 1000 * (layout.RING_STEPS + 3), 1000)
    for number in numbers:
        writer.add_timed_step(TimedStep(number, 10, 0, 3, {}))
    assert list(read(writer).timed_steps) == list(numbers[2:])


def test_time_in_graphs_stays_out_of_the_share_of_collectives(writer):
    writer.add_timed_step(TimedStep(2, 10, 0, 3, {}))
    writer.add_timed_step(TimedStep(3, 10, 0, 9, {}, graph_time=8))
    header = read(writer).header
    assert (header["timed_step_time"], header["timed_collective_time"]) == (10, 3)


@pytest.mark.parametrize("character", ["x", '"', "\\", "\n", "😀", "\udc80"])
def test_the_deepest_stack_with_the_worst_names_fits_its_note(writer, character):
    def descend(depth):
        return descend(depth - 1) if depth else 1 / 0

    name = character * 500
    descend.__code__ = descend.__code__.replace(co_filename=name, co_name=name)
    try:
        descend(100)
    except ZeroDivisionError as error:
        writer.set_stack(stacks.of_traceback(error.__traceback__), 0)
    stack = read(writer).stack
    assert len(stack) == stacks.MAX_FRAMES
    assert stack[-1][2].startswith("test_the_deepest_stack")


def test_a_part_warns_once_and_stays_off(writer, capfd):
    parts, calls = Parts(), []
    parts.report_to(writer)
    for _ in range(2):
        assert parts.call("steps", lambda: calls.append(1) or 1 / 0) is None
    parts.on("steps")
    assert calls == [1]
    assert len(capfd.readouterr().err.splitlines()) == 1
    assert read(writer).failed_parts() == {"steps": "ZeroDivisionError: division by zero"}


def test_the_kernel_names_the_writer_while_it_lives(tmp_path):
    def holder():
        with next(tmp_path.glob("*.page")).open("rb") as page:
            question = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
            return struct.unpack("hhqqi", fcntl.fcntl(page, fcntl.F_GETLK, question))[4]

    program = OPEN_A_PAGE.replace("; P(", "; page = P(") + "; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as process:
        process.stdout.readline()
        assert holder() == process.pid
        process.kill()
    assert holder() == 0


def test_a_page_is_readable_whatever_the_umask(tmp_path):
    folder = tmp_path / "new"
    subprocess.run([sys.executable, "-c", OPEN_A_PAGE, folder], check=True, umask=0o077)
    assert folder.stat().st_mode & 0o777 == 0o755
    assert next(folder.iterdir()).stat().st_mode & 0o777 == 0o644


def test_a_default_folder_that_is_a_link_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "DEFAULT_PARENT", str(tmp_path))
    os.symlink(tmp_path, layout.page_folder({}))
    with pytest.raises(PermissionError):
        PageWriter(layout.page_folder({}), {}, 0)


@pytest.mark.parametrize(("options", "cause"), [("size=64k", "No space"), ("ro", "Read-only")])
def test_a_full_or_read_only_tmpfs_is_an_error_and_not_a_bus_error(tmp_path, options, cause):
    require_root()
    script = f'mount -t tmpfs -o {options} none "$1" && "$2" -c "$3" "$1"; ls "$1"'
    command = [require_tool("unshare"), "--mount", "sh", "-c", script, "sh", tmp_path]
    result = subprocess.run([*command, sys.executable, OPEN_A_PAGE], capture_output=True, text=True)
    assert cause in result.stderr.splitlines()[-1]
    assert result.stdout == ""


def test_no_collection_starts_while_the_threads_are_listed():
    """Before Python 3.12 it would run finalizers under the interpreter's lock on that list."""
    is_enabled = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "_current_frames", lambda: is_enabled.append(gc.isenabled()) or {})
        stacks.all_threads()
    assert (is_enabled, gc.isenabled()) == ([sys.version_info >= (3, 12)], True)
