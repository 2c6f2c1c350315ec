import json
import logging
import os
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals import __version__
from gpuvitals.cli.flags import FLAGS, settings_from
from gpuvitals.cli.main import COMMANDS, main, parser_for
from gpuvitals.collectors.scrape import enabled_collectors
from gpuvitals.settings import Settings
from gpuvitals.util import logs
from gpuvitals.util.addresses import Address, parse_address
from gpuvitals.util.durations import parse_duration
from gpuvitals.util.errors import UsageError
from tests.support.exporter import GPUVITALS, isolated_env


def settings(*words, **environ):
    return settings_from(parser_for("serve").parse_args(words), environ)


def test_with_nothing_given_the_defaults_hold():
    assert settings() == Settings()


@pytest.mark.parametrize("flag", FLAGS, ids=lambda flag: flag.name)
def test_the_default_in_the_help_is_the_real_one(flag):
    actual = getattr(Settings(), flag.field)
    if actual in (None, ()):
        assert flag.default in ("none", "auto", "derived", "under /dev/shm", "its default fields")
    else:
        default = os.path.expandvars(flag.default)
        assert getattr(settings(**{flag.variable: default}), flag.field) == actual


@pytest.mark.parametrize("state_home", ["", "relative/path"])
def test_without_a_usable_state_home_the_state_is_in_the_home_folder(state_home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", state_home)
    monkeypatch.setenv("HOME", "/home/someone")

    assert settings().state_dir == "/home/someone/.local/state/gpuvitals"


def test_a_flag_wins_over_its_variable():
    environ = {"GPUVITALS_SAMPLE_INTERVAL": "2m", "GPUVITALS_WEB_LISTEN_ADDRESS": ":1, [::1]:2"}

    assert settings(**environ).sample_interval == 120
    assert settings(**environ).listen_addresses == (Address("", 1), Address("::1", 2))
    assert settings("--sample.interval=500ms", **environ).sample_interval == 0.5
    assert not settings("--no-web.enable-sd", GPUVITALS_WEB_ENABLE_SD="true").enable_sd


def test_collectors_are_switched_by_flag_or_variable():
    def names(chosen):
        return {collector.name for collector in enabled_collectors(chosen)}

    fewer = settings("--no-collector.process", GPUVITALS_COLLECTOR_CUDA="false")
    assert names(settings()) - names(fewer) == {"process", "cuda"}
    assert "cuda" in names(settings("--collector.cuda", GPUVITALS_COLLECTOR_CUDA="0"))


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match=r"GPUVITALS_CUDA_MEMORY: 'yes' is not one of auto, "):
        settings(GPUVITALS_CUDA_MEMORY="yes")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sever"], "unknown command 'sever'"),
        (["--sample.intervall=1s"], "--sample.intervall"),
        (["--no-collector.nothing"], "--no-collector.nothing"),
        (["--sample.interval"], "expected one argument"),
        (["--sample.interval=1"], "--sample.interval: '1' is not a duration"),
        (["--sample.interval=0s"], "not between 10ms and 1h"),
        (["--web.listen-address=9477"], "'9477' is not an address"),
        (["--web.listen-address=::1:9477"], "is not an address"),
        (["--web.listen-address=:70000"], "port from 0 to 65535"),
        (["--peers.allow=10.0.0.0/33"], "is not a network"),
        (["--web.config.file=/no/such/file"], "cannot read '/no/such/file': no such file"),
        (["--web.config.file=/"], "is a directory"),
        (["--path.procfs=/no/such"], "is not a folder"),
        (["demo", "--replay=/no/such/file"], "/no/such/file"),
        (["snapshot", "--log.level=\x1b[2J\n"], "--log.level"),
    ],
)
def test_bad_usage_is_one_line_that_names_the_cause(words, cause, capsys, monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)

    assert main(words) == 2

    out, error = capsys.readouterr()
    assert (out, error.count("\n"), error.strip().isprintable()) == ("", 1, True)
    assert cause in error


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = subprocess.run(
            [*GPUVITALS, f"--web.listen-address={address}"],
            env={**os.environ, **isolated_env(tmp_path)},
            capture_output=True,
            text=True,
        )

    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert f"cannot listen on {address}: address already in use" in line


def test_help_and_version(capsys):
    assert main(["--help"]) == main(["--version"]) == 0

    out = capsys.readouterr().out
    assert out.endswith(f"gpuvitals {__version__}\n")
    for command in COMMANDS:
        assert f"  {command} " in out
        assert COMMANDS[command].split()[0] in parser_for(command).format_help()


def test_durations_are_spelled_as_in_prometheus():
    assert [parse_duration(text) for text in ("500ms", "1m30s", "2h", "1d1ms")] == [
        0.5,
        90,
        7200,
        86400.001,
    ]
    for text in ("", "1.5s", "-1s", "1s1m", "1 s", "1S", "\N{ARABIC-INDIC DIGIT ONE}s"):
        with pytest.raises(ValueError, match="is not a duration"):
            parse_duration(text)


@given(st.text("[]:.0179af %-", max_size=12))
def test_an_address_is_refused_or_survives_a_round_trip(text):
    try:
        address = parse_address(text)
    except ValueError as error:
        refusal = str(error)
    else:
        assert parse_address(str(address)) == address
        return
    assert repr(text) in refusal


@pytest.mark.parametrize("style", ["logfmt", "json"])
def test_a_log_message_stays_on_one_line(style, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logs.configure("warn", style)

    logging.getLogger("gpuvitals.test").info("too minor")
    logging.getLogger("gpuvitals.test").warning("pod %s", 'a"\nlevel=error')

    (line,) = capsys.readouterr().err.splitlines()
    if style == "json":
        assert json.loads(line)["msg"] == 'pod a"\ufffdlevel=error'
    else:
        assert line.endswith('level=warn source=test msg="pod a\\"\ufffdlevel=error"')
