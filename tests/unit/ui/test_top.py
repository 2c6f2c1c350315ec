"""`gpuvitals top` in a real terminal, and in a pipe."""

import os
import re
import socket
import subprocess

import pytest

from gpuvitals.demo.job import STRAGGLER
from tests.support.exporter import GPUVITALS, Exporter, isolated_env
from tests.support.standin import StandIn
from tests.support.waiting import eventually
from tests.unit.ui.doubles import Proxy, Scripted, Terminal, with_hostile_names

pytestmark = pytest.mark.slow

COLOUR = re.compile(r"\x1b\[(?:\d+;)*[349][0-8](?:;\d+)*m")


@pytest.fixture
def no_exporter():
    """Points the default address at a port that is held, but on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"GPUVITALS_WEB_LISTEN_ADDRESS": f"127.0.0.1:{held.getsockname()[1]}"}


def piped(*args, env=None):
    command, env = [*GPUVITALS, "top", *args], os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_it_fits_follows_a_resize_and_leaves_the_terminal_as_it_was(demo, snapshot):
    with Terminal(f"--url={demo.url}", env={"COLUMNS": "80", "LINES": "24"}) as top:
        screen = top.showing("STRAGGLER", "DataLoader", "decode_image", "q quit", "SIMULATED")
        assert re.findall(r"^. +(\d) .*°C", screen, re.MULTILINE) == list("01234567")
        assert re.findall(r"^▶ +(\d)", screen, re.MULTILINE) == [str(STRAGGLER)] * 2
        assert COLOUR.search(top.showing("STRAGGLER", styled=True))

        top.tmux("resize-window", "-x", 5, "-y", 2)
        top.tmux("resize-window", "-x", 150, "-y", 50)
        eventually(lambda: "q quit" in top.showing("Perf", "PID").splitlines()[49])
        top.tmux("resize-window", "-x", 60, "-y", 18)
        top.showing("more GPUs", "STRAGGLER")

        top.tmux("send-keys", "d", *["PageDown"] * 15)
        top.showing("Samples", "scroll")
        top.tmux("resize-window", "-x", 150, "-y", 50)
        top.tmux("send-keys", "q")
        assert {"icanon", "echo", "isig"} <= set(top.showing("status 0", "extproc").split())
        assert top.tmux("display", "-p", "#{alternate_on} #{cursor_flag}").split() == ["0", "1"]


def test_with_no_color_the_culprit_is_still_marked(demo, snapshot):
    env = {"NO_COLOR": "1", "GPUVITALS_WEB_LISTEN_ADDRESS": f":{demo.port}"}
    with Terminal(env=env) as top:
        assert not COLOUR.search(top.showing("STRAGGLER", "▶", "▒▒", " quit", styled=True))


def test_old_data_says_so_until_the_exporter_is_back(demo, snapshot):
    with Proxy(demo) as proxy, Terminal(f"--url={proxy.url}/gpu") as top:
        top.showing("SIMULATED")
        proxy.up = False
        top.showing("OLD DATA", "STRAGGLER")
        proxy.up = True
        top.showing("gpuvitals SIMULATED")


def test_hostile_names_stay_text(demo, snapshot):
    with Scripted(demo, with_hostile_names(snapshot)) as server:
        with Terminal(f"--url={server.url}") as top:
            top.showing("onerror=alert(1)>[red]\ufffd]2;owned\ufffd\ufffd[2J", "q quit")
            assert "owned" not in top.tmux("display", "-p", "#{pane_title}")
        lines = piped(f"--url={server.url}").stdout.splitlines()
    assert sum("[red]" in line for line in lines) >= 6
    assert all(line.isprintable() for line in lines)


def test_piped_it_prints_one_plain_table_with_nothing_cut(demo, snapshot):
    result = piped(f"--url={demo.url}", env={"FORCE_COLOR": "1", "COLUMNS": "40"})
    assert result.returncode == 0
    assert result.stdout.isascii()
    assert "\x1b" not in result.stdout
    (table,) = (part for part in result.stdout.split("\n\n") if re.search(r"\S  +\S+  +\S", part))
    title, heading, *rows = table.splitlines()
    assert "SIMULATED" in title
    assert re.match(r" GPU .* CUDA free .* Rank .* Culprit$", heading)
    assert [row.split()[0] for row in rows] == list("01234567")
    assert "waiting for its DataLoader" in result.stdout
    assert all(owner["pod"] in result.stdout for g in snapshot["devices"] for owner in g["owners"])


def test_with_no_exporter_it_samples_by_itself(tmp_path, no_exporter):
    driver = StandIn(tmp_path, gpus=2)
    driver.set(0, name="[bold]H100\x1b[2J", utilization=37, memory_used=10 * 2**30)
    with Terminal("--cuda.memory=off", env=driver.env | no_exporter) as top:
        top.showing("[bold]H100", "37%", "10.0/79.6", "sampled by top", "gpuvitals run -- torchrun")
        driver.fault("*", gpu=1, error=15)
        top.showing("FAILED", "GPU 1: ", "37%")
        top.tmux("send-keys", "C-c")
        top.showing("status 0")


@pytest.mark.parametrize(
    ("error", "heading"), [(9, "driver is not available"), (0, "driver reports no GPU")]
)
def test_with_no_driver_or_no_gpu_it_says_what_to_do(tmp_path, no_exporter, error, heading):
    driver = StandIn(tmp_path / "driver", gpus=0)
    driver.fault("nvmlInit", error=error)
    env = driver.env | no_exporter | isolated_env(tmp_path) | {"GPUVITALS_SAMPLE_TIMEOUT": "1m"}
    output = piped("--cuda.memory=off", env=env).stdout
    assert heading in output
    assert "gpuvitals doctor" in output
    assert "gpuvitals demo" in output


def test_it_takes_over_when_this_machines_exporter_ends(tmp_path):
    driver = StandIn(tmp_path, gpus=1)
    with Exporter(command="demo") as exporter:
        env = driver.env | {"GPUVITALS_WEB_LISTEN_ADDRESS": exporter.address}
        with Terminal("--cuda.memory=off", env=env) as top:
            top.showing("SIMULATED", exporter.url)
            exporter.stop()
            assert "SIMULATED" not in top.showing("sampled by top", "H100")


def test_it_says_why_it_passed_over_something_that_listens_here(demo, tmp_path):
    driver = StandIn(tmp_path / "driver", gpus=1)
    with Proxy(demo) as proxy:
        here = {"GPUVITALS_WEB_LISTEN_ADDRESS": proxy.url.removeprefix("http://")}
        result = piped("--cuda.memory=off", env=driver.env | isolated_env(tmp_path) | here)
    assert result.returncode == 0
    assert "sampled by top, as " in result.stderr


def test_a_url_that_does_not_answer_is_an_error_and_not_this_machine(no_exporter):
    result = piped(f"--url={no_exporter['GPUVITALS_WEB_LISTEN_ADDRESS']}")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"gpuvitals: nothing listens at \S+\n", result.stderr)
