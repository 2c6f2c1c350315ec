"""What a job has lost, in words: each large loss with its place in the code and what to try."""

from __future__ import annotations

from typing import NamedTuple

from gpuvitals.jobs.verdicts import wording
from gpuvitals.jobs.verdicts.causes import WORDS
from gpuvitals.jobs.verdicts.state import Frame
from gpuvitals.ui.formatters import Json, is_down, percent
from gpuvitals.ui.times import span

# Every job loses a little, so nothing is named until the losses together reach both of these.
_LEAST_TOTAL, _LEAST_SECONDS = 0.05, 1.0
_LEAST_NAMED = 0.03
_LEAST_ADVISED = 0.05
_MAX_NAMED = 4
_SLOW_STATES = ("straggler", "slow")
_WORDS = {str(cause): words for cause, words in WORDS.items()}  # A newer exporter may have more.
_ON_RANKS = {
    "dataloader": "waiting for the loader of {}",
    "compute": "waiting for {} to compute",
    "gpu": "to the slow GPU of {}",
    "stage": "to the heavy pipeline stage of {}",
}


class NamedLoss(NamedTuple):
    cause: str
    ratio: float
    phrase: str  # Follows the share, as in "31% waiting for the loader of rank 5".
    advice: str  # Empty for a loss that is too small to be worth the work.


def total(job: Json) -> str:
    """Such as "38% of its training time (2 min)"."""
    return f"{percent(total_ratio(job))} of its training time ({span(_total_seconds(job))})"


def total_ratio(job: Json) -> float:
    return min(float(sum(loss["ratio"] or 0 for loss in job.get("losses", ()))), 1.0)


def _total_seconds(job: Json) -> float:
    return float(sum(loss["seconds"] for loss in job.get("losses", ())))


def named_losses(job: Json) -> list[NamedLoss]:
    """The largest first. Empty for a job that has lost little."""
    if total_ratio(job) < _LEAST_TOTAL or _total_seconds(job) < _LEAST_SECONDS:
        return []
    large = [loss for loss in job["losses"] if (loss["ratio"] or 0) >= _LEAST_NAMED]
    return [_named(job, loss) for loss in large[:_MAX_NAMED]]


def _named(job: Json, loss: Json) -> NamedLoss:
    cause, verdict = loss["cause"], _verdict_on(job, loss)
    words = _WORDS.get(cause)
    what = words.lost_to if words else cause
    phrase = what if what.startswith("waiting") else f"to {what}"
    if loss["ranks"]:
        whose = wording.rank_list(loss["ranks"])
        phrase = _ON_RANKS[cause].format(whose) if cause in _ON_RANKS else f"{phrase} on {whose}"
    if verdict.get("location"):
        phrase += f", in {place(verdict['location'])}"
    advice = verdict.get("advice") or (words.advice if words and cause != "unknown" else "")
    return NamedLoss(cause, loss["ratio"], phrase, advice * (loss["ratio"] >= _LEAST_ADVISED))


def _verdict_on(job: Json, loss: Json) -> Json:
    """The latest verdict that named this loss, and if possible its place. Empty if none did."""
    earlier = (period["verdict"] for period in reversed(job.get("timeline", ())))
    fitting = [
        verdict
        for verdict in (job["verdict"], *earlier)
        if verdict["state"] in _SLOW_STATES
        and verdict["cause"] == loss["cause"]
        and (verdict["ranks"][0] in loss["ranks"] if verdict["ranks"] else not loss["ranks"])
    ]
    return min(fitting, key=lambda verdict: not verdict.get("location"), default={})


def place(location: Json) -> str:
    return wording.place(Frame(location["file"], location["line"], location["function"]))


def headline(job: Json) -> str:
    """The verdict's summary. That a job finished is not the whole truth if it lost much."""
    summary = str(job["verdict"]["summary"])
    return f"{summary}, but lost {total(job)}" if _is_in_headline(job) else summary


def _is_in_headline(job: Json) -> bool:
    return job["verdict"]["state"] == "finished" and bool(named_losses(job))


def loss_lines(job: Json) -> list[str]:
    """The total unless the headline has it, and then each loss above its advice."""
    named = named_losses(job)
    if not named:
        return []
    lead = f"So far it has lost {total(job)}:" if job["running"] else f"It lost {total(job)}:"
    lines = [] if _is_in_headline(job) else [lead]
    for loss in named:
        lines.append(f"{percent(loss.ratio):>5} {loss.phrase}")
        if loss.advice and not is_down(job):  # It would compete with the advice on the fault.
            lines.append(f"      {loss.advice}")
    if (rest := total_ratio(job) - sum(loss.ratio for loss in named)) >= 0.005:
        lines.append(f"{percent(rest):>5} to smaller causes")
    return lines


def loss_sentence(job: Json) -> str:
    """The losses with no total and no advice, for a view that is short of lines."""
    parts = [f"{percent(loss.ratio)} {loss.phrase}" for loss in named_losses(job)]
    if len(parts) > 1:
        parts[-1] = f"and {parts[-1]}"
    return f"Lost{' so far' * job['running']}: {', '.join(parts)}." if parts else ""


def evidence(job: Json, verdict: Json) -> list[str]:
    """The verdict's, without its mention of another loss that `loss_lines` lists."""
    listed = [_WORDS[loss.cause].lost_to for loss in named_losses(job) if loss.cause in _WORDS]
    return [
        line
        for line in verdict["evidence"]
        if not (line.startswith("another ") and any(words in line for words in listed))
    ]


def first_advice(job: Json) -> str:
    """The verdict's or, for a job that ran to its end, that on its largest loss."""
    largest = named_losses(job)[:1] if job["verdict"]["state"] == "finished" else []
    return job["verdict"].get("advice") or "".join(loss.advice for loss in largest)
