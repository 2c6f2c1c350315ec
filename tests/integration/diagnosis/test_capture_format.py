import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.cli.main import main
from gpuvitals.devices.capture.format import MAX_BYTES, dumps, parse

TEXT = (Path(__file__).parent / "captures/standin-h200-mig.capture.json").read_text()
INIT = {"nvmlInit()": {"answer": None}}


def document(**changes):
    base = {"format": "gpuvitals-capture", "version": 1, "calls": {"driver": INIT}}
    return json.dumps(base | changes).encode()


def with_call(call, outcome):
    return document(calls={"driver": INIT, "gpu0": {call: outcome}})


def test_a_version_1_capture_is_written_back_as_it_was():
    assert dumps(parse(TEXT.encode())) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_capture_saved_on_windows_reads_the_same(encoding):
    assert parse(TEXT.replace("\n", "\r\n").encode(encoding)) == parse(TEXT.encode())


BAD = {
    "empty": b" \n",
    "not JSON at line 3": TEXT.encode()[:50],
    "not text": b'{"\xff": 1}',
    "nested too deeply": b"[" * 10**6,
    "at most 8 MiB": b" " * (MAX_BYTES + 1),
    "not the output of `gpuvitals capture`": b'{"schema_version": 1, "devices": []}',
    "has version 2, and this gpuvitals reads version 1": document(version=2),
    "has version True": document(version=True),
    "'version' is given twice": b'{"version": 1, "version": 1}',
    "calls must be a JSON object": document(calls=[]),
    "lacks the driver's answer": document(calls={}),
    "names 'cpu0'": document(calls={"cpu0": {}}),
    "xids names 'gpu0'": document(xids={"gpu0": [31]}),
    "at most 1000 codes": document(xids={"00000000:3B:00.0": [31] * 1001}),
    "gpu0, power: a call is spelled": with_call("power", {"answer": 1}),
    "exactly one of": with_call("nvmlX()", {"answer": 1, "error": 3}),
    "made of numbers": with_call("nvmlX()", {"answer": "12"}),
    "must be made of": with_call("nvmlX()", {"answer": [[[[[[[1]]]]]]]}),
    "answer must be made": with_call("nvmlX()", {"answer": float("nan")}),
    "must be text": with_call("nvmlDeviceGetName()", {"answer": 1}),
    "an NVML code": with_call("nvmlX()", {"error": "lost"}),
    "hang or crash": with_call("nvmlX()", {"fault": "melt"}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_capture_stops_the_demo_with_one_line_that_names_the_cause(tmp_path, capsys, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    listen = "--web.listen-address=127.0.0.1:0"
    assert main(["demo", f"--replay={tmp_path}/bad.json", listen]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.json" in line
    assert cause in line


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["answer", "error", "fault", "gpu0", "x"]), inner)
    ),
    max_leaves=6,
)


@given(
    st.binary(max_size=64)
    | st.builds(with_call, st.sampled_from(["nvmlX(1)", "nvmlDeviceGetName()"]), JSON)
    | st.builds(
        lambda key, value: document(**{key: value}),
        st.sampled_from(["version", "calls", "xids", "made_with"]),
        JSON,
    )
    | st.builds(
        lambda at, junk: TEXT.encode()[:at] + junk + TEXT.encode()[at + 1 :],
        st.integers(0, len(TEXT)),
        st.binary(max_size=3),
    )
)
def test_any_input_is_refused_or_survives_being_written_again(data):
    capture = None
    with suppress(ValueError):
        capture = parse(data)
    assert capture is None or parse(dumps(capture).encode()) == capture
