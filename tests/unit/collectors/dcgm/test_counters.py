import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.collectors.dcgm.counters import CountersFile, parse_counters
from gpuvitals.collectors.dcgm.fields import FIELDS
from gpuvitals.collectors.dcgm.unsupported_fields import unsupported_names
from gpuvitals.util.errors import UsageError

SAMPLE = Path(__file__).with_name("counters.csv").read_text(encoding="utf-8")
ROWS = [
    ("DCGM_FI_DEV_GPU_TEMP", "gauge", "Die temperature (°C)."),
    ("DCGM_FI_DEV_DEC_UTIL", "gauge", "Decoder load, in percent."),
    ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "counter", "Replays."),
    ("DCGM_FI_DRIVER_VERSION", "label", "Driver"),
]
HABITS = {
    "as is": SAMPLE.encode(),
    "BOM and CRLF": SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": SAMPLE.replace("\n", "\r").encode(),
    "UTF-16": SAMPLE.encode("utf-16"),
    "Windows-1252": SAMPLE.encode("cp1252"),
    "indented": re.sub(r"(?m)^", " \t ", SAMPLE).encode(),
    "letter case": SAMPLE.replace("DCGM_FI_DEV", "dcgm_Fi_dev").replace("gauge", "GAUGE").encode(),
    "quoted": re.sub(r"(?m)^(.+?), (\w+), (.*)", r'"\1","\2", "\3"', SAMPLE).encode(),
    "semicolons": re.sub(r"(?m)^(.+?), (\w+), ", r"\1;\2;", SAMPLE).encode(),
    "tabs": re.sub(r"(?m)^(.+?), (\w+), ", r"\1\t\2\t", SAMPLE).encode(),
    "empty columns": SAMPLE.replace("\n", ",,\n").encode(),
    "mixed delimiters": SAMPLE.replace(", gauge,", ";gauge|").encode(),
    "unclosed quote": SAMPLE.replace("Replays", '"Replays').encode(),
    "heading row": SAMPLE.removeprefix("# ").encode(),
    "help on two lines": SAMPLE.replace(
        "Decoder load, in percent.", '"Decoder load,\nin percent."'
    ).encode(),
}


def rows(data):
    return [field[:3] for field in parse_counters(data).fields]


@pytest.mark.parametrize("habit", HABITS)
def test_a_file_means_the_same_however_it_was_saved(habit):
    assert rows(HABITS[habit]) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "# x\n\nDCGM_FI_DEV_GPU_TMEP, gauge, x",
            "line 3: unknown field 'DCGM_FI_DEV_GPU_TMEP'; did you mean DCGM_FI_DEV_GPU_TEMP?",
        ),
        ("DCGM_FI_PROF_SM_ACTVE, gauge, x", "did you mean DCGM_FI_PROF_SM_ACTIVE?"),
        ("DCGM_FI_DEV_ECC_DBE_VOL_TOTL, counter", "did you mean DCGM_FI_DEV_ECC_DBE_VOL_TOTAL?"),
        ("DCGM_FI_DEV_BAR1_UESD, gauge", "did you mean DCGM_FI_DEV_BAR1_USED?"),
        ("metrics:\n  - file: x", "line 1: unknown field 'metrics:'; rows are FIELD, type, help"),
        ("DCGM_FI_DEV_GPU_TEMP, guage, x", "line 1: unknown type 'guage'"),
        ("# only a comment", "it has 0 rows"),
        ("DCGM_FI_DEV_GPU_TEMP\n" * 1001, "it has 1001 rows"),
        ("#" * 300_000, "it is over 256 KiB"),
    ],
    ids=["field", "profiling", "ecc", "lacking", "yaml", "type", "empty", "many", "large"],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_counters(text.encode())


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, gauge", "is not supplied by gpuvitals"),
        ("DCGM_FI_DEV_COMPUTE_PIDS, gauge", "is not supplied by gpuvitals"),
        ("DCGM_FI_PROF_PIPE_INT_ACTIVE, gauge", "is not supplied by gpuvitals"),
        ("DCGM_FI_DEV_SXID_FATAL_ERROR, gauge", "is not supplied by gpuvitals"),
        ("DCGM_FI_DEV_NVSWITCH_LATENCY_LOW_P07, gauge", "is not supplied by gpuvitals"),
        ("DCGM_EXP_P2P_STATUS, gauge", "is not supplied by gpuvitals"),
        ("DCGM_FI_DEV_GPU_TEMP, counter", "is listed again"),
        ("DCGM_FI_DEV_SERIAL, gauge", "is text, which only the type label can show"),
        ("DCGM_FI_DEV_XID_ERRORS, label", "cannot be a label"),
    ],
)
def test_a_row_that_cannot_be_supplied_costs_only_a_warning(row, problem):
    counters = parse_counters(f"{SAMPLE}{row}, x\n".encode())
    assert [field[:3] for field in counters.fields] == ROWS
    assert counters.warnings == [f"line 8: {row.split(',')[0]} {problem}, and is skipped"]


def test_each_lacking_field_is_a_plain_name_that_is_listed_once_and_not_supplied():
    names = [*unsupported_names(), *FIELDS]
    assert len(names) == len(set(names))
    assert all(re.fullmatch(r"DCGM(_[A-Z0-9]+)+", name) for name in names)


def test_the_names_of_release_1_stay_in_lower_case():
    text = b"dcgm_gpu_utilization, gauge, a\ndcgm_fi_prof_dram_active, gauge, b"
    assert [name for name, *_ in rows(text)] == ["dcgm_gpu_utilization", "dcgm_fi_prof_dram_active"]
    assert parse_counters(text).fields[0].number({"gpu_utilization_pct": 80}) == 80


def test_a_changed_file_is_read_again_unless_it_is_broken(tmp_path, caplog):
    path = tmp_path / "counters.csv"
    path.write_text("DCGM_FI_DEV_GPU_TEMP, gauge, x")
    file = CountersFile(str(path))
    path.write_text("DCGM_FI_DEV_FB_USED, gauge, longer")
    assert [field.name for field in file.fields()] == ["DCGM_FI_DEV_FB_USED"]
    path.write_text("oops")
    assert [field.name for field in file.fields()] == ["DCGM_FI_DEV_FB_USED"]
    file.fields()
    assert caplog.text.count("line 1: unknown field 'oops'") == 1


@given(st.integers(0, len(SAMPLE)), st.integers(0, 5), st.binary(max_size=6))
def test_a_damaged_file_gives_valid_families_or_a_one_line_error(position, cut, inserted):
    data = SAMPLE.encode()
    found, message = [], ""
    try:
        found = rows(data[:position] + inserted + data[position + cut :])
    except UsageError as error:
        message = str(error)
    assert message.isprintable()
    for name, kind, help_text in found:
        assert re.fullmatch(r"(?ai)DCGM_\w+", name)
        assert kind in ("gauge", "counter", "label", "unknown")
        assert help_text.isprintable()
