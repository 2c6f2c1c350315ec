"""The answer of `gpuvitals check`, for people and for the programs that act on it."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpuvitals.json_api.node import NodeReasonJson
from gpuvitals.util.text import printable

UNKNOWN = "unknown"
_LONGEST = 1000


class Fitness(Struct, kw_only=True):
    """This is also the output of `--format json`."""

    schema_version: int = 1
    fit: bool = False
    state: str  # ok, degraded, failed or unknown.
    summary: str
    reasons: list[NodeReasonJson] = []
    expected_gpus: int | None = None
    found_gpus: int | None = None
    source: str = "sample"  # Or the URL of the exporter that answered.
    simulated: bool = False


class Answer(NamedTuple):
    text: str
    status: int


def _line(text: str) -> str:
    return printable(text, _LONGEST)


def _text(fitness: Fitness) -> Answer:
    others = (r for r in fitness.reasons if r.detail not in fitness.summary)
    lines = [f"{fitness.state}: {fitness.summary}", *(f"{r.state}: {r.detail}" for r in others)]
    return Answer("\n".join(map(_line, lines)), 0 if fitness.fit else 1)


def _json(fitness: Fitness) -> Answer:
    return Answer(
        msgspec.json.format(msgspec.json.encode(fitness)).decode(), 0 if fitness.fit else 1
    )


def _nagios(fitness: Fitness) -> Answer:
    word, status = ("UNKNOWN", 3) if fitness.state == UNKNOWN else ("CRITICAL", 2)
    if fitness.fit:
        word, status = ("OK", 0) if fitness.state == "ok" else ("WARNING", 1)
    first, *rest = _text(fitness).text.replace("|", "/").split("\n")  # A bar starts the figures.
    figures = "" if fitness.found_gpus is None else f" | gpus={fitness.found_gpus}"
    return Answer(
        "\n".join([f"GPUVITALS {word} - {first.partition(': ')[2]}{figures}", *rest]), status
    )


def _npd(fitness: Fitness) -> Answer:
    """node-problem-detector takes one message, of which it keeps 80 characters by default."""
    return Answer(
        _line(fitness.summary), 0 if fitness.fit else 2 if fitness.state == UNKNOWN else 1
    )


FORMATS: dict[str, Callable[[Fitness], Answer]] = {
    "text": _text,
    "json": _json,
    "nagios": _nagios,
    "npd": _npd,
}
