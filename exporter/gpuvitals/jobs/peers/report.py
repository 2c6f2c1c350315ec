"""What one exporter tells another about a job: the body of /peer.

Exporters of any versions share a job. An unknown field is ignored, a missing one takes its default,
and an unknown state or cause reads as "unknown". The first release is stricter: it drops a report
with over 32 groups in a list, or with a name that it does not know. So the rest of the groups
travel in `more_groups`, and a newer name in `newer_state` or `newer_cause`, which it ignores.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any
from urllib.parse import urlencode

from msgspec import Meta, MsgspecError, Struct, convert, json, to_builtins

from gpuvitals.jobs.efficiency.model import Efficiency
from gpuvitals.jobs.peers.model import MAX_GAPS, MAX_NODE_RANKS, Gap, JobView
from gpuvitals.jobs.verdicts.model import CAUSES, MAX_CULPRITS, MAX_EVIDENCE, STATES, Loss, Verdict
from gpuvitals.jobs.verdicts.state import LIVES, MAX_FRAMES, Count, Frame, RankState, Seconds
from gpuvitals.util.text import printable

PATH = "/peer"
VERSION = 1
MAX_BYTES = 2 << 20
MAX_RANKS = MAX_NODE_RANKS
# Other text has 256 characters.
_TEXT_LIMITS = dict.fromkeys(("summary", "evidence", "advice", "reason", "remedy"), 1000)
# A quote where a string may begin, and no other within 256 characters.
_LONG_TEXT = re.compile(rb'"(?<=[:,\[{\s]")[^"]{257}')
_ONLY_QUOTES = bytes(byte if byte == ord('"') else ord("x") for byte in range(256))
_FIRST_RELEASE_GROUPS = 32
_FIRST_RELEASE_NAMES = {
    "state": ("starting", "healthy", "straggler", "hung", "failed", "finished"),
    "cause": ("dataloader", "compute", "gpu", "network", "stopped", "exited", "mismatch"),
}


class Report(Struct, frozen=True):
    ranks: Annotated[tuple[RankState, ...], Meta(max_length=MAX_RANKS)] = ()
    verdict: Verdict = Verdict()
    age: Seconds = 0.0  # of the peer's sample, when it answered
    # Lateness is given only for the ranks of the node that asked.
    lateness: Annotated[tuple[tuple[Count, Seconds], ...], Meta(max_length=MAX_RANKS)] = ()
    # Two more gaps stand for the nodes that are not listed, and the ranks that never joined.
    missing: Annotated[tuple[Gap, ...], Meta(max_length=MAX_GAPS + 2)] = ()
    losses: Annotated[tuple[Loss, ...], Meta(max_length=len(CAUSES))] = ()
    efficiency: Efficiency = Efficiency()
    for_section: bool = False  # Whether the verdict may reach the asker's section by its relay.


class OtherAttemptError(Exception):
    """The peer is sound, but has the job before or after a restart."""


def request_path(job_id: str, asking_rank: int, detail: bool = False, section: bool = False) -> str:
    """`section` marks the requests between a relay and the gatherer, in both directions."""
    flags = {name: 1 for name, is_set in (("detail", detail), ("section", section)) if is_set}
    query = {"job": job_id, "rank": asking_rank, **flags}
    return f"{PATH}?{urlencode(query)}"


def encode(job_id: str, view: JobView, age: float, asking: Collection[int]) -> dict[str, Any]:
    """Returns the JSON of this node's report, cut to the limits of every reader."""
    lateness = tuple((rank, view.lateness[rank]) for rank in asking if rank in view.lateness)
    ranks = view.local[:MAX_RANKS]
    value = to_builtins(Report(ranks, view.verdict, age, lateness, view.missing, view.losses))
    value["efficiency"] = to_builtins(view.efficiency)
    verdict = value["verdict"]
    if location := verdict["location"]:
        verdict["location"] = (location[0], max(location[1], 0), location[2])
    for gap in value["missing"]:
        gap["ranks"] = gap["ranks"][:MAX_RANKS]
    for owner in (verdict, *verdict["stacks"], *value["ranks"]):
        owner["stack"] = [(f, max(line, 0), name) for f, line, name in owner["stack"][:MAX_FRAMES]]
    for owner in _with_groups(value["ranks"]):
        if more := owner["groups"][_FIRST_RELEASE_GROUPS:]:
            owner.update(groups=owner["groups"][:_FIRST_RELEASE_GROUPS], more_groups=more)
    for key, known in _FIRST_RELEASE_NAMES.items():
        if verdict[key] not in (*known, "unknown", None):
            verdict.update({key: "unknown", f"newer_{key}": verdict[key]})
    verdict["ranks"] = verdict["ranks"][:MAX_CULPRITS]
    verdict["evidence"] = verdict["evidence"][:MAX_EVIDENCE]
    verdict["stack"] = [Frame(*frame)._asdict() for frame in verdict["stack"]]
    return {"version": VERSION, "job_id": job_id, "attempt": view.attempt, **value}


def decode(value: Any, job_id: str, attempt: int, ranks: Collection[int]) -> Report:
    """Raises ValueError for an invalid report. A peer speaks only for the `ranks` it enrolled."""
    try:
        if value["version"] != VERSION:
            raise ValueError("it is of another version")
        if value["job_id"] != job_id:
            raise ValueError("it is about another job")
        if convert(value["attempt"], Count) != attempt:
            raise OtherAttemptError
        text = json.encode({key: value[key] for key in Report.__struct_fields__ if key in value})
        sent = json.decode(text)
        if not has_only_plain_text(text):  # Cleaning is slow, and is seldom needed.
            sent = printable_copy(sent)
        # A rank whose life has a newer name cannot be judged, so it stays out of sight.
        usable = {s["rank"]: s for s in sent.get("ranks", ()) if s.get("life", "running") in LIVES}
        sent["ranks"] = [usable[rank] for rank in ranks if rank in usable]
        for owner in _with_groups(sent["ranks"]):
            if "more_groups" in owner:
                owner["groups"] += owner["more_groups"]
        verdict = sent.get("verdict", {})
        for key, known in (("state", STATES), ("cause", CAUSES)):
            if name := verdict.get(f"newer_{key}", verdict.get(key)):
                verdict[key] = name if name in known else "unknown"
        verdict["stack"] = [[f[key] for key in Frame._fields] for f in verdict.get("stack", ())]
        sent["losses"] = [loss for loss in sent.get("losses", ()) if loss["cause"] in CAUSES]
        return convert(sent, Report)
    except (TypeError, LookupError, AttributeError, RecursionError, MsgspecError) as error:
        raise ValueError("it is malformed") from error


def _with_groups(ranks: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the JSON objects that have a list of groups: each rank, and its step statistics."""
    return (owner for rank in ranks for owner in (rank, rank.get("pace")) if owner)


def has_only_plain_text(text: bytes) -> bool:
    """Whether the JSON's strings all have at most 256 printable ASCII characters, and no escape."""
    is_plain = text.isascii() and b"\\" not in text and b"\x7f" not in text
    may_be_long = b"x" * 257 in text.translate(_ONLY_QUOTES)  # It spares most texts the search.
    return is_plain and not (may_be_long and _LONG_TEXT.search(text))


def printable_copy(value: Any, limit: int = 256) -> Any:
    """Returns a copy of some JSON in which all text is short and safe to show."""
    if type(value) is str:
        return printable(value, limit)
    if type(value) is dict:
        return {
            printable(key): printable_copy(item, _TEXT_LIMITS.get(key, 256))
            for key, item in value.items()
        }
    return [printable_copy(item, limit) for item in value] if type(value) is list else value
