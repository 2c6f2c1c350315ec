"""`why --flight-recorder` on made-up and bad files. tests/integration/nccl has torch's own."""

import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.cli.main import main
from gpuvitals.jobs.flight_recorder import dumps, plain_pickle
from gpuvitals.jobs.flight_recorder.verdict import judge_dumps
from gpuvitals.util.errors import UsageError
from tests.support.mutations import mutations


def dump(issued, completed, name="0"):
    """Of one of three ranks. Like a dump at a timeout, it may hold only the unfinished calls."""
    entries = [
        {
            "pg_id": 0,
            "process_group": (name, "default_pg"),
            "collective_seq_id": number,
            "profiling_name": "nccl:_all_gather_base",
            "state": "scheduled",
            "input_sizes": [[4]],
            "input_dtypes": ["Float"],
            "frames": [{"name": "train\x1b[2J", "filename": "/a/train.py", "line": 7}],
        }
        for number in range(completed + 1, issued + 1)
    ]
    status = {"last_enqueued_collective": issued, "last_completed_collective": completed}
    config = {name: {"desc": "default_pg", "ranks": "[0, 1, 2]"}}
    return {"version": "2.10", "pg_config": config, "pg_status": {"0": status}, "entries": entries}


def write(folder, *by_rank):
    for rank, each in enumerate(by_rank):
        if each is not None:
            data = each if isinstance(each, bytes) else pickle.dumps(each, protocol=2 + rank)
            (folder / f"trace_{rank}").write_bytes(data)
    return str(folder)


def test_a_rank_with_nothing_pending_gets_its_groups_name_from_a_peer(tmp_path, capsys):
    folder = write(tmp_path, dump(11, 9), dump(9, 9), dump(11, 9))
    assert main(["why", "--flight-recorder", folder]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "rank 1 is stuck outside any collective"
    assert "  ranks 0, 2 reached all_gather #10 of group default_pg" in lines
    assert "  rank 1 in that group: issued 9, completed 9" in lines
    assert "Stack of ranks 0, 2, innermost first:" in lines
    assert [line.split()[1] for line in lines if line.startswith("*")] == ["1"]
    assert all(line.isprintable() for line in lines)


def test_a_gpu_that_finished_less_is_named_though_its_host_kept_up(tmp_path):
    verdict = judge_dumps(write(tmp_path, dump(12, 11), dump(12, 9), dump(12, 11))).verdict
    assert (verdict.ranks, verdict.cause) == ((1,), "gpu")


def test_a_rank_with_no_dump_is_named_if_all_others_wait_alike(tmp_path, capsys):
    folder = write(tmp_path, json.dumps(dump(10, 9)).encode(), None, dump(10, 9))
    assert main(["why", "--flight-recorder", folder, "--json"]) == 0
    job = json.loads(capsys.readouterr().out)
    assert job["verdict"]["ranks"] == job["missing"][0]["ranks"] == [1]


def test_dumps_with_nothing_pending_show_no_hang(tmp_path):
    assert judge_dumps(write(tmp_path, *[dump(9, 9)] * 3)).verdict.state == "unknown"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_would_run_code_is_refused_and_runs_none(tmp_path, capsys):
    folder = write(tmp_path, dump(10, 9) | {"extra": Payload(str(tmp_path / "ran"))})
    assert main(["why", "--flight-recorder", folder]) == 2
    assert "trace_0 as a dump: it holds more than plain data (GLOBAL" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b"step 1, loss 2.3\n", "neither a pickle nor JSON"),
        (pickle.dumps(dump(10, 9))[:-40], "trace_0 as a dump"),
        (pickle.dumps([1]), "Expected `object`"),
        (pickle.dumps(dump(10, 9) | {"version": "3.0"}), "version 3.0"),
        (pickle.dumps({1, 2}), "more than plain data"),
        (b"\x80\x02})" + b"\x85" * 5000 + b"Ns.", "keys are not text"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "Expected `object`"),
        (b"\x80\x02X\xff\xff\xff\x7f.", "trace_0 as a dump"),
        (b'{"x":' + b"[" * 100_000, "trace_0 as a dump"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_with_the_file_and_the_reason(tmp_path, data, words):
    with pytest.raises(UsageError, match=words.replace("(", r"\(")):
        judge_dumps(write(tmp_path, data))


def test_what_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_pickle, "_MAX_OBJECTS", 100)
    with pytest.raises(UsageError, match="over 100 objects"):
        judge_dumps(write(tmp_path, b"\x80\x02" + b"]" * 101 + b"."))
    os.truncate(tmp_path / "trace_0", dumps.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 64 MiB"):
        judge_dumps(str(tmp_path))


def test_a_folder_that_is_missing_empty_or_mixed_is_refused(tmp_path):
    def refusal(folder=tmp_path):
        with pytest.raises(UsageError) as caught:
            judge_dumps(str(folder))
        return str(caught.value)

    assert "No such file" in refusal(tmp_path / "nowhere")
    assert "has no dump" in refusal()
    os.mkfifo(tmp_path / "trace_0")
    assert "not a regular file" in refusal()
    (tmp_path / "other_0").touch()
    assert "other_N and trace_N" in refusal()


def test_plain_data_comes_back_as_the_standard_library_gives_it():
    leaves = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.text()
    values = st.recursive(
        leaves,
        lambda v: st.lists(v) | st.lists(v).map(tuple) | st.dictionaries(st.text(), v),
        max_leaves=10,
    )

    @given(values, st.integers(2, 5))
    def check(value, protocol):
        assert plain_pickle.loads(pickle.dumps(value, protocol)) == value

    check()


def test_any_change_to_a_dump_gives_a_verdict_or_a_refusal(tmp_path):
    @given(mutations(json.loads(json.dumps(dump(11, 9)))))
    def check(value):
        try:
            verdict = judge_dumps(write(tmp_path, value, dump(9, 9), dump(11, 9))).verdict
        except UsageError:
            return
        assert verdict.summary.isprintable()

    check()
