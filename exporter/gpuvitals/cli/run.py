"""Runs a command with the probe in each of its PyTorch processes."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import TYPE_CHECKING, Any

from gpuvitals.cli.flags import FLAGS, add_flags, fields_from
from gpuvitals.launcher.command import Command, end_like
from gpuvitals.probe import probed_environment
from gpuvitals.probe.cuda import LAUNCH_METHODS
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

if TYPE_CHECKING:
    from gpuvitals.launcher.embedded import EmbeddedExporter
    from gpuvitals.launcher.silence import SilenceWatch
    from gpuvitals.settings import Settings

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # As in a shell.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] -- COMMAND..."
    parser.add_argument(
        "--rendezvous",
        metavar="URL",
        help="Where the ranks find each other: tcp://HOST:PORT, env:// or file:///SHARED/PATH."
        " By default, wherever the job's own ranks do.",
    )
    parser.add_argument(
        "--launch.method",
        dest="launch_method",
        choices=LAUNCH_METHODS,
        default=os.environ.get("GPUVITALS_LAUNCH_METHOD") or "auto",
        help="How to measure kernel launch latency: canary times empty launches of the probe's"
        " own, cupti times the job's, off launches nothing. auto, the default, is canary.",
    )
    parser.add_argument(
        "--no-serve", action="store_true", help="Never start an exporter; only write pages."
    )
    parser.add_argument(
        "--quiet",
        "-q",
        "--no-summary",
        action="store_true",
        help="Print no summary at the end, and only the errors of the embedded exporter.",
    )
    add_flags(parser, [flag.name for flag in FLAGS])  # Finding the collectors would take too long.
    parser.add_argument(
        "words", metavar="COMMAND", nargs=argparse.REMAINDER, help="The command and its arguments."
    )


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not words[0]:
        raise UsageError("no command to run; try: gpuvitals run -- python train.py")
    fields = fields_from(args)
    _check(args, fields, words)
    environ = _environment(args, fields)
    try:
        command = Command(words, environ)
    except OSError as error:
        _say(f"cannot run {words[0]!r}: {error.strerror}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    # The command is running: from here on, nothing may fail in a way that changes its status.
    silence = _watch_for_silence(environ, args.quiet)
    settings = _settings(fields)
    exporter = None if args.no_serve else _serve(settings, args.quiet)
    status = command.wait()
    try:
        lines = _wind_up(settings, environ, exporter, status, blame=not command.was_told_to_end)
    except Exception as error:
        lines = [f"no summary: {error!r}"]
    if exporter is not None:
        exporter.stop()
    why_silent = silence.end() if silence is not None else []
    if not lines and status == 0:
        lines = why_silent
    if not args.quiet:
        _say(*lines)
    return end_like(status)


def _watch_for_silence(environ: dict[str, str], quiet: bool) -> SilenceWatch | None:
    from gpuvitals.launcher.silence import SilenceWatch
    from gpuvitals.probe import run_notice
    from gpuvitals.probe.formats.layout import page_folder

    run_notice.send(run_notice.NESTED)  # To a `run` around this one, if there is any.
    if quiet or environ.get("GPUVITALS_DISABLE", "") not in ("", "0"):
        return None
    return SilenceWatch(page_folder(environ), environ["GPUVITALS_RUN_ID"], _say)


def _settings(fields: dict[str, Any]) -> Settings:
    from gpuvitals.settings import Settings  # Importing dataclasses takes a third of our start.

    return Settings(**fields)


def _check(args: argparse.Namespace, fields: dict[str, Any], words: list[str]) -> None:
    """Names a mistake now, rather than hours into the job."""
    if args.launch_method not in LAUNCH_METHODS:
        choices = ", ".join(LAUNCH_METHODS)
        raise UsageError(f"GPUVITALS_LAUNCH_METHOD: {args.launch_method!r} is not one of {choices}")
    if args.rendezvous == "":
        raise UsageError("--rendezvous is empty; expected tcp://HOST:PORT, env:// or file:///PATH")
    if args.rendezvous or os.environ.get("GPUVITALS_RENDEZVOUS"):
        from gpuvitals.probe.rendezvous import check

        try:
            check(args.rendezvous, os.environ, words)
        except ValueError as error:
            raise UsageError(str(error)) from None
    if "web_config_file" in fields and not args.no_serve:
        from gpuvitals.http.server.security import WebSecurity

        WebSecurity(fields["web_config_file"])
    if "client_config_file" in fields:
        from gpuvitals.jobs.peers.coordinator import Coordinator

        Coordinator(_settings(fields)).close()


def _environment(args: argparse.Namespace, fields: dict[str, Any]) -> dict[str, str]:
    environ = probed_environment(
        os.environ,
        page_dir=fields.get("page_dir"),
        rendezvous=args.rendezvous,
        launch_method=args.launch_method,
        hang_after=fields.get("job_hang_after"),
        run_id=os.urandom(8).hex(),
    )
    # From these, the rendezvous tells other nodes where this one's exporter is.
    if "advertise_address" in fields:
        environ["GPUVITALS_ADVERTISE_ADDRESS"] = str(fields["advertise_address"])
    if "listen_addresses" in fields:
        environ["GPUVITALS_WEB_LISTEN_ADDRESS"] = ",".join(map(str, fields["listen_addresses"]))
    return environ


def _serve(settings: Settings, quiet: bool) -> EmbeddedExporter | None:
    try:
        from dataclasses import replace

        from gpuvitals.launcher.embedded import EmbeddedExporter

        return EmbeddedExporter(replace(settings, log_level="error") if quiet else settings, _say)
    except Exception as error:  # Such as no thread to be had.
        _say(f"no metrics are served: {error}")
        return None


def _wind_up(
    settings: Settings,
    environ: dict[str, str],
    exporter: EmbeddedExporter | None,
    status: int,
    blame: bool,
) -> list[str]:
    """Leaves the reports of this run's jobs, and returns their summary."""
    from gpuvitals.probe.formats.layout import page_folder

    folder = page_folder(environ)
    if not (os.path.isdir(folder) and os.listdir(folder)):
        return []
    from gpuvitals.launcher.closing import closing_jobs
    from gpuvitals.launcher.final_report import keep_reports
    from gpuvitals.ui.summary import describe

    may_linger = status != 0 or (exporter is not None and exporter.is_serving)
    jobs = closing_jobs(settings, folder, environ["GPUVITALS_RUN_ID"], may_linger)
    if exporter is not None:
        exporter.stop()  # It writes its last reports as it ends.
    return list(describe(jobs, blame, keep_reports(jobs, settings))) if jobs else []


def _say(*lines: str) -> None:
    """In one write, so that the lines of several runs do not mix."""
    text = "".join(f"gpuvitals: {printable(line, 1000)}\n" for line in lines)
    with contextlib.suppress(OSError):  # Nobody reads it any more.
        os.write(2, text.encode())
