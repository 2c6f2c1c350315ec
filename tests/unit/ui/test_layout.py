"""What `top` puts on a screen of a given size."""

import copy
import io
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from gpuvitals.http.client import FetchError
from gpuvitals.jobs.signals import SIGNALS
from gpuvitals.ui.terminal.display import Display, plain_text
from gpuvitals.ui.terminal.source import Latest, Source, checked
from tests.unit.ui.doubles import stalled, with_ranks


def latest(snapshot):
    return Latest(checked(snapshot, "here"), "here", time.monotonic() + 3600)


def draw(snapshot, width=80, height=24, keys=(), encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    screen = Display(Console(file=file, width=width, height=height))
    for key in keys:
        screen.lines(latest(snapshot))
        screen.press(key)
    return screen.lines(latest(snapshot))


def text(*args, **kwargs):
    return "\n".join(line.plain for line in draw(*args, **kwargs))


def test_the_first_screen_says_what_is_wrong_what_it_costs_and_what_to_do(snapshot):
    snapshot = copy.deepcopy(snapshot)
    slow = snapshot["jobs"][0]
    slow |= {"world_size": 64, "ranks": [slow["ranks"][0] | {"rank": n} for n in range(64)]}
    dead = copy.deepcopy(slow) | {"job_id": "other", "running": False}
    dead["verdict"] |= {"state": "failed", "summary": "rank 9 lost its GPU"}
    snapshot["jobs"].append(dead)
    reason = {"state": "failed", "detail": "It fell off the bus. Reboot the node."}
    snapshot["devices"][7]["health"] = {"state": "failed", "reasons": [reason]}
    cable = {"state": "degraded", "detail": "Port mlx5_2 is down. Check its cable."}
    reasons = [reason | {"detail": f"GPU 7: {reason['detail']}"}, cable]
    snapshot["node"]["health"] = {"state": "failed", "reasons": reasons}
    assert re.search(r"FAILED  other .*Rank 9 lost its GPU.*STRAGGLER", text(snapshot), re.DOTALL)
    screen = text(snapshot, keys=["tab"])
    words = " ".join(screen.split())
    for expected in (
        "node FAILED",
        "GPU 7: It fell off the bus. Reboot the node. GPU 3: ",
        f"Node: {cable['detail']}",
        "waiting for the loader of rank 4, in decode_image (data.py:88), and ",
        "% to Python's garbage collector.",
        slow["verdict"]["advice"],
        "FAILED other rank 9 lost its GPU",
    ):
        assert words.count(expected) == 1, screen
    assert words.count("fell off") == 1
    assert re.search(r"^▶  4 .*▇.*ms$", screen, re.MULTILINE)
    assert re.search(r"^ +7 .* FAILED", screen, re.MULTILINE)


def test_problems_that_do_not_fit_are_counted(snapshot):
    snapshot = copy.deepcopy(snapshot)
    reasons = [{"state": "degraded", "detail": f"Port {n} is down."} for n in range(9)]
    snapshot["node"]["health"]["reasons"] = reasons
    assert "Port 1 is down.\nand 7 more problems: press d" in text(snapshot)
    assert "Port 8 is down." in text(snapshot, keys=["d"])


def test_the_details_show_the_ports_and_only_the_nvlinks_at_fault(snapshot):
    snapshot = copy.deepcopy(snapshot)
    gpu = snapshot["devices"][1]
    gpu["nvlinks"][4]["up"] = gpu["nvlinks"][5]["up"] = False
    gpu["health"]["reasons"] = [{"detail": "NVLink 4 is down.", "links": [4]}]
    snapshot["node"]["rdma_ports"][2] |= {"up": False, "state": "init", "errors": {"crc": 1200}}
    screen = text(snapshot, 80, 150, keys=["d"])
    assert re.search(r"Bad NVLink.*\n +1 +4 DOWN +none *\n\n", screen)
    assert re.search(r"^mlx5_2/1 +INIT .* 1,200 crc", screen, re.MULTILINE)


def test_a_job_with_no_loader_has_no_column_for_one(snapshot):
    assert "▒ loader" in text(snapshot)
    snapshot = copy.deepcopy(snapshot)
    for rank in snapshot["jobs"][0]["ranks"]:
        rank["breakdown"]["dataloader"] = None
    assert re.search(r"Rank GPU ▇ compute · collectives +Comp Coll", text(snapshot))


def test_a_snapshot_of_the_first_release_is_still_shown(snapshot):
    snapshot = copy.deepcopy(snapshot)
    job = snapshot["jobs"][0]
    del snapshot["node"], job["losses"], job["time_seconds"], job["goodput_ratio"], job["workload"]
    del job["verdict"]["advice"], job["verdict"]["location"], job["verdict"]["stacks"]
    for keys in ([], ["d"]):
        assert "waiting for its DataLoader" in text(snapshot, keys=keys)


def test_when_rows_are_left_out_the_culprit_and_the_failed_gpu_stay(snapshot):
    snapshot = with_ranks(snapshot, 72, culprit=70)
    snapshot["devices"] = [snapshot["devices"][0] | {"index": index} for index in range(32)]
    snapshot["devices"][30]["health"] = {"state": "failed", "reasons": []}
    screen = text(snapshot)
    assert re.search(r"▶ 70 .* stuck", screen)
    assert re.search(r" 30 .* FAILED", screen)
    assert f"and {32 - screen.count('°C')} more GPUs" in screen


def test_the_most_urgent_job_comes_first_and_tab_shows_the_next(snapshot):
    hung = with_ranks(snapshot, 2, culprit=1)["jobs"][0] | {"job_id": "other"}
    snapshot = snapshot | {"jobs": [*snapshot["jobs"], hung]}
    assert "HUNG  other" in text(snapshot)
    assert "STRAGGLER" in text(snapshot, keys=["tab"])
    assert "HUNG  other" in text(snapshot, keys=["tab", "tab"])


def test_a_missing_reading_is_a_dash_and_a_zero_is_a_zero(snapshot):
    gpu = snapshot["devices"][0] | {"gpu_utilization_pct": 0, "nvml_used_bytes": 2**30}
    gpu |= dict.fromkeys(("cuda_free_bytes", "power_watts", "temperature_celsius"))
    assert re.search(
        r" 0% +1\.0/79\.6 +- +- +- ", plain_text(latest(snapshot | {"devices": [gpu]}))
    )


def test_a_rank_that_waits_for_the_culprit_is_not_said_to_compute(snapshot):
    snapshot = with_ranks(snapshot, 2, culprit=1)
    snapshot["jobs"][0]["ranks"][0]["phase"] = "compute"
    assert " waiting\n" in text(snapshot)
    snapshot["jobs"][0]["verdict"]["ranks"] = []
    assert " compute\n" in text(snapshot)


def test_a_lost_gpu_whose_index_was_taken_is_named_by_its_address(snapshot):
    well, lost = snapshot["devices"][:2]
    lost = lost | {"index": 0, "nvml_status": "Unavailable", "nvml_reason": "gone"}
    assert f"GPU 0 at {lost['pci_bus_id']}: gone" in text(snapshot | {"devices": [well, lost]})


def test_jobs_that_could_not_be_read_are_not_called_absent(snapshot):
    assert "could not be read" in text(snapshot | {"jobs": [], "failed_stages": ["jobs"]})


def test_a_stalled_exporter_looks_old_at_once_and_its_jobs_are_not_called_absent(snapshot):
    output = plain_text(Source(lambda: stalled(snapshot, 3600), "here", None).latest)
    assert re.search(r"OLD DATA \(simulated\), from 6\d min ago", output)
    assert "No training job" not in output


def test_the_plain_table_has_every_rank_once_with_a_gpu_or_without(snapshot):
    ended = with_ranks(snapshot, 2, culprit=1)["jobs"][0] | {"job_id": "old", "running": False}
    output = plain_text(latest(snapshot | {"jobs": [*snapshot["jobs"], ended]}))
    rows = [re.split(r"  +", row.strip()) for row in output.split("\n\n")[0].splitlines()[2:]]
    assert [(row[0], row[-7]) for row in rows] == list(zip("01234567--", "012345--01", strict=True))
    blamed = [row[-7] for row in rows if row[-1] != "-"]
    assert blamed == [str(snapshot["jobs"][0]["verdict"]["ranks"][0]), "1"]


def test_the_details_show_each_signal_that_a_rank_reports(snapshot):
    snapshot = copy.deepcopy(snapshot)
    for rank in snapshot["jobs"][0]["ranks"]:
        rank |= {signal.key: 10 + rank["rank"] for signal in SIGNALS}
        del rank["probe_dropped"]
    screen = text(snapshot, 100, 150, keys=["d"])
    shown = re.findall(r"^(\w+) +10 +15 +5$", screen, re.MULTILINE)
    assert shown == [signal.key for signal in SIGNALS if signal.key != "probe_dropped"]


def test_a_terminal_without_unicode_gets_ascii(snapshot):
    assert text(snapshot, encoding="ascii").isascii()


@settings(max_examples=40)
@given(st.integers(1, 220), st.integers(1, 70), st.sampled_from([(), ("d", "page down")]))
def test_every_size_is_filled_exactly_even_with_wide_characters(snapshot, width, height, keys):
    snapshot = copy.deepcopy(snapshot)
    snapshot["jobs"][0]["job_id"] = snapshot["devices"][0]["name"] = "学習" * 50
    lines = draw(snapshot, width, height, keys)
    assert len(lines) == height
    assert max(line.cell_len for line in lines) <= width


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ([], "not a gpuvitals exporter"),
        ({"schema_version": 2, "last_update_ms": 0, "sample_interval_ms": 1}, "upgrade"),
    ],
)
def test_another_kind_of_answer_is_named(answer, complaint):
    with pytest.raises(FetchError, match=complaint):
        checked(answer, "here")


@settings(max_examples=60)
@given(st.randoms(), st.sampled_from([None, -1, 10**400, 1e300, "\x1b", [], {}, [None], True]))
def test_a_damaged_snapshot_is_drawn_or_refused_without_a_traceback(snapshot, random, damage):
    snapshot = parent = copy.deepcopy(snapshot)
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if parent is snapshot and random.random() < 0.8:
            key = random.choice(["devices", "jobs"])
        if not (parent[key] and isinstance(parent[key], dict | list)) or random.random() < 0.1:
            break
        parent = parent[key]
    parent[key] = damage
    try:
        shown = text(snapshot, 150, 50)
    except FetchError as error:
        shown = str(error)
    assert "\x1b" not in shown
