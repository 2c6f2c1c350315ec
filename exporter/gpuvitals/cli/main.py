"""Picks the command. Only that command's module is imported, which keeps `run` quick to start."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpuvitals import __version__
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

COMMANDS = {
    "serve": "Run the exporter. This is the default.",
    "demo": "Run the exporter over a simulated node and job, or over a capture.",
    "snapshot": "Print one JSON snapshot.",
    "run": "Run a command with the probe in each of its PyTorch processes.",
    "why": "Tell which rank of a job is slow or stuck, and why.",
    "jobs": "List running and ended jobs, worst first.",
    "report": "Give the account of one job, or of two side by side.",
    "top": "Watch GPUs and jobs in the terminal.",
    "check": "Tell whether this node is fit for jobs, by the exit status.",
    "doctor": "Check what works on this machine, and how to mend what does not.",
    "capture": "Print this machine's driver answers, masked, for a bug report.",
    "install-probe": "Copy the probe into a folder, for an init container.",
}
_STREAMS = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def parser_for(command: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"gpuvitals.cli.{command.replace('-', '_')}")
    parser = _Parser(
        f"gpuvitals {command}",
        description=COMMANDS[command],
        allow_abbrev=False,
        # Asking the terminal for its width would import shutil, and three compressors with it.
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100),
    )
    module.add_arguments(parser)
    parser.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # The command of `run` must find closed what was closed. Our own workers must not.
    _fill_closed_streams(inheritable=words[:1] != ["run"])
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character of the answer.
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _dispatch(words)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"gpuvitals: {printable(' '.join(str(error).split()), 1000)}", file=sys.stderr)
        # To Nagios, 2 would condemn the node, and 3 means that the check could not tell.
        return 3 if words[:1] == ["check"] and {"nagios", "--format=nagios"} & {*words} else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as in `gpuvitals snapshot | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _fill_closed_streams(inheritable: bool) -> None:
    """Puts /dev/null on closed standard descriptors, or a pipe or a socket would get them."""
    for name, mode in _STREAMS:
        if getattr(sys, name) is None:  # Python found it closed.
            descriptor = os.open(os.devnull, os.O_RDWR)  # The kernel gives the lowest free number.
            os.set_inheritable(descriptor, inheritable)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def _dispatch(words: list[str]) -> int:
    first = words[0] if words else "serve"
    if first in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if first == "--version":
        print(f"gpuvitals {__version__}")
        return 0
    command, rest = ("serve", words) if first.startswith("-") else (first, words[1:])
    if command not in COMMANDS:
        raise UsageError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
    args = parser_for(command).parse_args(rest)
    return int(args.run_command(args))


def _overview() -> str:
    return "\n".join(
        [
            "usage: gpuvitals [COMMAND] [OPTIONS]\n",
            "A Prometheus exporter for NVIDIA GPUs and the PyTorch jobs that run on them.\n",
            *(f"  {name:15}{summary}" for name, summary in COMMANDS.items()),
            "\n`gpuvitals COMMAND --help` lists a command's options. --version prints the version.",
        ]
    )
