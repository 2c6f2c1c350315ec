import os
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.host.kernel_log import KernelLog, parse

GPU = "00000000:3B:00.0"
LINE = b"4,901,5000000,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"


@pytest.fixture
def follow(stack):
    return lambda path: stack.enter_context(closing(KernelLog(str(path))))


def codes(log):
    return [report.code for report in log.poll()]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (LINE, (GPU, 79, 5)),
        (b"4,9,5000000,-,caller=T1;NVRM: Xid (PCI:0000:3B:00): 13, pid='<unknown>'", (GPU, 13, 5)),
        (b"[    7.250000] NVRM: Xid (0000:3b:00): 31, Ch 0000000b", (GPU, 31, 7.25)),
        (b"NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 94, pid=7", (GPU, 94, 100)),
        (b"NVRM: Xid (PCI:0018:06:00): 149, NETIR_LINK_EVT", ("00000018:06:00.0", 149, 100)),
        (b"4,9,999000000,-;NVRM: Xid (PCI:0000:3b:00): 79, stamped ahead of now", (GPU, 79, 100)),
        (b"4,9,5,-;nvidia-nvswitch0: SXid (PCI:0000:3b:00.0): 12028, Non-fatal", None),
        (b"4,9,5,-;NVRM: GPU at PCI:0000:3b:00: GPU-926ecdb0", None),
        (b'5,9,5,-;audit: comm="x;NVRM: Xid (PCI:0000:3b:00): 79,"', None),
        (b" DEVICE=NVRM: Xid (PCI:0000:3b:00): 79,", None),
    ],
)
def test_the_forms_of_an_xid_line(line, expected):
    assert parse(line, uptime=100) == expected


@given(st.integers(0, len(LINE)), st.integers(0, 9), st.binary())
def test_a_damaged_line_gives_a_sane_xid_or_none(at, removed, inserted):
    xid = parse(LINE[:at] + inserted + LINE[at + removed :], uptime=100)
    assert xid is None or (
        len(xid.pci_bus_id) == len(GPU) and xid.code < 10**4 and xid.uptime <= 100
    )


def test_a_line_written_in_two_parts_counts_once(kmsg, follow):
    log = follow(kmsg)
    kmsg.write_bytes(LINE[:45])
    assert codes(log) == []
    with kmsg.open("ab") as file:
        file.write(LINE[45:])
    assert [codes(log), codes(log)] == [[79], []]


def test_a_huge_log_is_read_a_bounded_piece_at_a_time(kmsg, follow):
    kmsg.write_bytes(b"x" * 5 * 2**20 + b"\n" + LINE)
    log = follow(kmsg)
    assert [codes(log) for _ in range(4)] == [[], [], [79], []]


def test_a_pipe_with_no_writer_does_not_block(tmp_path, follow):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    log = follow(pipe)
    assert codes(log) == []
    pipe.write_bytes(LINE)
    assert codes(log) == [79]


def test_records_lost_to_the_ring_do_not_end_the_reading(kmsg, follow, monkeypatch):
    answers = iter([BrokenPipeError(), LINE, BlockingIOError()])

    def read(*_):
        if isinstance(answer := next(answers), OSError):
            raise answer
        return answer

    log = follow(kmsg)
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        assert codes(log) == [79]
    assert log.problem is None


@pytest.mark.parametrize(("name", "problem"), [("absent", "No such file"), ("", "Is a directory")])
def test_an_unreadable_log_says_why(name, problem, tmp_path, follow):
    log = follow(tmp_path / name)
    assert codes(log) == []
    assert problem in log.problem
