"""`gpuvitals check`: whether this node is fit for jobs, as an exit status and a reason."""

import argparse
import logging
import os
from dataclasses import replace
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from gpuvitals.cli.flags import FLAGS, add_flags, settings_from
from gpuvitals.cli.remote import Remote, add_remote_arguments
from gpuvitals.http.client import FetchError
from gpuvitals.json_api.node import NodeHealthJson, NodeReasonJson, node_record
from gpuvitals.node.missing_gpus import too_few
from gpuvitals.sampling.assembly import QUICK_INTERVAL, health_sampler, settled_snapshot
from gpuvitals.settings import Settings
from gpuvitals.ui.check import FORMATS, UNKNOWN, Fitness
from gpuvitals.util.errors import UsageError

_FLAGS = ("expect-gpus", "rdma.exclude", "sample.timeout", "pause-file", "state-dir", "path.")
_SECONDS_FOR_EXPORTER = 2.0
_SECONDS_TO_START = 15.0  # Without persistence mode, the driver first starts every GPU.


class _Node(Struct):
    """The part of the snapshot's `node` that is needed, so that the rest may change."""

    health: NodeHealthJson
    expected_gpus: int | None = None
    found_gpus: int | None = None
    rdma_ports: list[object] = []


class _Driver(Struct):
    reason_code: str | None = None


class _Snapshot(Struct):
    node: _Node
    driver: _Driver
    simulated: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="text",
        help="`nagios` and `npd` (node-problem-detector) use their own exit codes. Default: text.",
    )
    parser.add_argument("--strict", action="store_true", help="A degraded node is not fit either.")
    add_remote_arguments(parser)
    add_flags(parser, [flag.name for flag in FLAGS if flag.name.startswith(_FLAGS)])


def run(args: argparse.Namespace) -> int:
    logging.disable(logging.WARNING)  # The answer says the same.
    try:
        settings, remote = settings_from(args), Remote(args)
    except UsageError as error:
        if args.format != "nagios":  # To Nagios, the usual status 2 would condemn the node.
            raise
        fitness = Fitness(state=UNKNOWN, summary=str(error))
    else:
        fitness = _ask(remote, settings) or _sample(settings)
    fitness.fit = fitness.state == "ok" or (fitness.state == "degraded" and not args.strict)
    text, status = FORMATS[args.format](fitness)
    print(text)
    return status


def _ask(remote: Remote, settings: Settings) -> Fitness | None:
    """The exporter knows the recent past too. Returns None where a sample here can say more."""
    here = not remote.given_by_user or _is_this_machine(remote.url)
    try:
        snapshot = msgspec.convert(remote.get("/json", _SECONDS_FOR_EXPORTER), _Snapshot)
    except (FetchError, msgspec.ValidationError) as error:
        why = str(error) if isinstance(error, FetchError) else f"{remote.url} tells no node health"
        return None if here else Fitness(state=UNKNOWN, summary=why, source=remote.url)
    if snapshot.simulated and not remote.given_by_user:
        return None
    fitness = _fitness(snapshot.node, settings.expect_gpus)
    # While the exporter is paused, someone is resetting a GPU, and a handle of ours would block it.
    if here and fitness.state == UNKNOWN and snapshot.driver.reason_code != "paused":
        return None
    fitness.source, fitness.simulated = remote.url, snapshot.simulated
    if snapshot.simulated:
        fitness.summary = f"(simulated) {fitness.summary}"
    return fitness


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1", os.uname().nodename.lower()) or host.startswith("127.")


def _sample(settings: Settings) -> Fitness:
    with health_sampler(replace(settings, sample_interval=QUICK_INTERVAL)) as sampler:
        sampler.wait_ready(_SECONDS_TO_START + 2 * settings.sample_timeout)
        node = settled_snapshot(sampler).node
    record = node_record(node)
    ports: list[object] = list(record.rdma_ports)
    return _fitness(_Node(record.health, node.expected_gpus, node.found_gpus, ports), None)


def _fitness(node: _Node, expected: int | None) -> Fitness:
    state, reasons, found = node.health.state, node.health.reasons, node.found_gpus
    counted = any(reason.code == "gpu_missing" for reason in reasons)
    if expected is not None and found is not None and found < expected and not counted:
        state, reasons = "failed", [NodeReasonJson(*too_few(found, expected)), *reasons]
    if state == "ok":
        ports = len(node.rdma_ports)
        summary = _some(found or 0, "GPU") + (f", {_some(ports, 'RDMA port')}" if ports else "")
    elif state in ("degraded", "failed") and reasons:
        summary = reasons[0].detail
    else:
        state, summary = UNKNOWN, node.health.unknown_reason or "the node's health is not known"
    return Fitness(
        state=state,
        summary=summary,
        reasons=reasons,
        expected_gpus=node.expected_gpus if expected is None else expected,
        found_gpus=found,
    )


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
