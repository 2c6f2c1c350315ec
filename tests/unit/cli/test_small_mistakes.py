"""A slip on the command line is named, and a plain terminal can show every answer."""

import io
import os
import sys

import pytest

from gpuvitals.cli import why
from gpuvitals.cli.flags import fields_from
from gpuvitals.cli.main import main, parser_for
from gpuvitals.util.errors import UsageError
from tools.reference import own_arguments


@pytest.mark.parametrize("flag", ["--web.config.file", "--client.config.file"])
def test_a_pipe_is_refused_as_a_settings_file(tmp_path, flag):
    os.mkfifo(tmp_path / "pipe")
    keeps_it_from_blocking = os.open(tmp_path / "pipe", os.O_RDWR)
    with os.fdopen(keeps_it_from_blocking), pytest.raises(UsageError, match="not a regular file"):
        fields_from(parser_for("serve").parse_args([flag, str(tmp_path / "pipe")]), {})


def test_a_file_is_refused_as_the_page_folder_and_a_missing_folder_is_not(tmp_path):
    parse = parser_for("serve").parse_args
    assert fields_from(parse([f"--page-dir={tmp_path}/later"]), {})["page_dir"]
    with pytest.raises(UsageError, match=r"--page-dir: .* is not a folder"):
        fields_from(parse([f"--page-dir={__file__}"]), {})


@pytest.mark.parametrize("command", ["why", "jobs", "report", "top"])
def test_a_second_url_is_refused(command):
    with pytest.raises(UsageError, match="--url: give it only once"):
        parser_for(command).parse_args(["--url=http://127.0.0.1:1", "--url=http://127.0.0.1:2"])


def test_an_ascii_terminal_gets_an_answer_with_other_characters(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(why, "run", lambda _: print("3 \N{MICRO SIGN}s") or 0)

    assert main(["why"]) == 0
    assert terminal.buffer.getvalue() == b"3 ?s\n"


def test_the_reference_has_every_spelling_of_a_flag():
    spelled = [row[0] for command in ("top", "run") for row in own_arguments(command)[0]]
    assert {"`--once`, `-1`", "`--quiet`, `-q`, `--no-summary`"} <= set(spelled)
