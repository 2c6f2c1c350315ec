"""`gpuvitals top`: GPUs and jobs in the terminal."""

import argparse
import io
import logging
import os
import sys
from contextlib import closing

from rich.console import Console

from gpuvitals.cli.flags import add_flags, settings_from
from gpuvitals.cli.remote import Remote, add_remote_arguments
from gpuvitals.http.client import FetchError
from gpuvitals.ui.terminal.display import plain_text, watch
from gpuvitals.ui.terminal.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_remote_arguments(parser)
    parser.add_argument(
        "--once", "-1", action="store_true", help="Print one plain table, as when piped."
    )
    add_flags(parser, ["cuda.memory", "page-dir"])
    parser.epilog = (
        "With no --url and no exporter on this machine, top samples by itself. "
        "--cuda.memory and --page-dir apply only then."
    )


def run(args: argparse.Namespace) -> int:
    remote = Remote(args)
    own = None if remote.given_by_user else settings_from(args)
    logging.disable()  # A log line would tear the screen, and the snapshot holds the reasons.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with closing(Source(lambda: remote.get("/json"), remote.url, own)) as source:
            if (
                args.once
                or not sys.stdout.isatty()
                or os.environ.get("TERM") in ("dumb", "unknown")
            ):
                source.settle()
                print(plain_text(source.latest))
            else:
                watch(source, _console())
            if source.caveat:
                print(f"gpuvitals: {source.caveat}", file=sys.stderr)
    except FetchError as error:
        print(f"gpuvitals: {error}", file=sys.stderr)
        return 1
    return 0


def _console() -> Console:
    # rich prefers these variables to the terminal's own size, and so would miss a resize.
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)
    return Console(force_terminal=True, markup=False, emoji=False, highlight=False)
