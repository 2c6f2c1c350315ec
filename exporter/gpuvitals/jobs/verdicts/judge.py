"""One verdict for a job, from the states of whichever of its ranks are in sight."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpuvitals.jobs.verdicts import failures, hangs, stragglers
from gpuvitals.jobs.verdicts.cancellation import outside_end
from gpuvitals.jobs.verdicts.hardware import with_hardware
from gpuvitals.jobs.verdicts.losses.ledger import NO_LOSSES, CurrentLosses
from gpuvitals.jobs.verdicts.model import Judgement, Verdict
from gpuvitals.jobs.verdicts.pauses import OtherRanks, known_pause
from gpuvitals.jobs.verdicts.places import with_place
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES, Rules
from gpuvitals.jobs.verdicts.slow import largest_loss, mean_delays
from gpuvitals.jobs.verdicts.stalls import Stall, last_stall
from gpuvitals.jobs.verdicts.state import RankState, any_pipelined
from gpuvitals.jobs.verdicts.stepless import steps_not_found
from gpuvitals.jobs.verdicts.suspension import suspension
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph
from gpuvitals.jobs.verdicts.wording import PARTIAL_VIEW, duration, rank_list
from gpuvitals.probe.formats.roster import MAX_RANKS

_PAUSE_SECONDS = 5.0
_PAUSE_STEPS = 5
_INSIDE_GRAPHS = "its collectives are in CUDA graphs: a slow GPU or network in there cannot be seen"


def judge(
    ranks: Sequence[RankState],
    world_size: int,
    rules: Rules = DEFAULT_RULES,
    previous: Verdict | None = None,
    vanished: Collection[int] = (),
    stall: Stall = (),
    unarrived: tuple[int, ...] = (),
    losses: CurrentLosses = NO_LOSSES,
) -> Judgement:
    """`previous` steadies a verdict near its threshold, and `stall` is the last judgement's.

    `vanished` ranks were in sight before, and `unarrived` ones have not come to the job's store.
    """
    ranks = sorted(ranks, key=lambda rank: rank.rank)
    stall = last_stall(ranks, stall)
    judgement = _judge(ranks, world_size, rules, previous, vanished, stall, unarrived, losses)
    judgement = replace(judgement, stall=stall)
    judgement = replace(judgement, verdict=with_place(judgement.verdict, ranks, previous))
    judgement = replace(judgement, verdict=with_hardware(judgement.verdict, ranks, world_size))
    if len(ranks) >= world_size:
        return judgement
    unseen = rank_list(set(range(min(world_size, MAX_RANKS))) - {rank.rank for rank in ranks})
    verdict = judgement.verdict
    if verdict.state == "healthy":
        paused = verdict.lost_ratio is None
        summary = verdict.summary if paused else "nothing is wrong with the ranks in sight"
        verdict = Verdict("unknown", summary)
    summary = f"{verdict.summary}{PARTIAL_VIEW}{unseen} missing)"
    return replace(judgement, verdict=replace(verdict, summary=summary))


def _judge(
    ranks: Sequence[RankState],
    world_size: int,
    rules: Rules,
    previous: Verdict | None,
    vanished: Collection[int],
    stall: Stall,
    unarrived: tuple[int, ...],
    losses: CurrentLosses,
) -> Judgement:
    if not ranks:
        return Judgement(Verdict("unknown", "no rank is in sight"))
    live = [rank for rank in ranks if not rank.ended]
    if verdict := outside_end(ranks, world_size, rules, previous):
        return Judgement(verdict)
    if verdict := failures.failure(ranks, world_size, vanished, stall, unarrived):
        return Judgement(verdict)
    if not live:
        steps = max(rank.steps for rank in ranks)
        return Judgement(Verdict("finished", f"finished cleanly after {steps} steps"))
    if verdict := suspension(live, rules) or _idle_verdict(live, world_size):
        return Judgement(verdict)
    never_seen = max(world_size - len(ranks) - len(vanished), 0)
    others = OtherRanks(len(ranks) - len(live), len(vanished), never_seen, unarrived)
    if verdict := hangs.hang(live, rules, others, bool(previous and previous.state == "hung")):
        return Judgement(verdict)
    groups = stragglers.paced_groups(live)
    lateness = stragglers.lateness(groups, world_size, any_pipelined(live))
    was_slow = previous if previous and previous.state == "straggler" else None
    was_network = bool(was_slow and was_slow.cause == "network")
    steady = (
        stragglers.straggler(lateness, rules, set(was_slow.ranks if was_slow else ()))
        or stragglers.slow_network(groups, rules, was_network)
        or stragglers.slow_transfers(live, world_size, rules, was_network)
    )
    verdict = largest_loss(steady, losses.found, live, rules, previous or Verdict())
    verdict = verdict or _no_fault(live, world_size, rules, others)
    if verdict.state == "healthy" and losses.early_ratio >= rules.slow_share:
        summary = (
            f"about {losses.early_ratio:.0%} of its first steps' time is lost; looking for why"
        )
        is_starting = previous is None or previous.state == "starting"
        verdict = Verdict("starting" if is_starting else "unknown", summary)
    seconds = {rank: late.seconds for rank, late in lateness.items()}
    for rank, delay in mean_delays(verdict, losses.found).items():
        seconds[rank] = max(seconds.get(rank, 0.0), delay)
    return Judgement(verdict, seconds)


def _idle_verdict(live: Sequence[RankState], world_size: int) -> Verdict | None:
    """Processes that do not train, and keep nobody waiting, are not stuck either."""
    rank = live[0]
    # A launcher that has looked at one batch has no steps, and nor has an idle model server.
    stepless = not any(r.steps or r.phase == "dataloader" or r.life == "stopped" for r in live)
    if stepless and (world_size == 1 or not WaitGraph(live).waiting):
        return steps_not_found(live) or Verdict("starting", "starting: no step so far")
    files = [frame.file for frame in rank.stack[:2]] if world_size == 1 else []
    if files[1:] and files[0].endswith("selectors.py") and "asyncio/" in files[1]:
        idle = duration(rank.idle_seconds)  # It may be a notebook, or a server with no requests.
        return Verdict("unknown", f"idle for {idle}: its event loop waits for work")
    return None


def _no_fault(
    live: Sequence[RankState], world_size: int, rules: Rules, others: OtherRanks
) -> Verdict:
    steps = max(rank.steps for rank in live)
    idle = min(rank.idle_seconds for rank in live)
    paces = [rank.pace for rank in live if rank.pace]
    so_far = f"{steps} step{'s' * (steps != 1)} so far"
    if not paces and steps <= rules.warm_up_steps + rules.window_steps:
        reason = known_pause(live, others) if idle > _PAUSE_SECONDS else None
        summary = f"starting: {reason or so_far}"
        return steps_not_found(live) or Verdict("starting", summary)
    step = statistics.median(pace.step_seconds for pace in paces) if paces else 0.0
    if idle > max(_PAUSE_SECONDS, _PAUSE_STEPS * step):
        if reason := known_pause(live, others):
            return Verdict("healthy", f"paused for {duration(idle)}: {reason}")
        limit = duration(hangs.threshold(live, rules))
        return Verdict("unknown", f"no progress for {duration(idle)}; after {limit} it is a hang")
    if world_size == 1:
        pace = f", {duration(step)} each" if paces else ""
        return Verdict("healthy", f"{so_far}{pace}", lost_ratio=0.0)
    if len(paces) < len(live):
        return Verdict("unknown", "making progress, with too few recent timed steps to compare")
    summary = f"no rank is late: {len(live)} of {world_size} running, {duration(step)} a step"
    unseen = (_INSIDE_GRAPHS,) if any(pace.in_graphs for pace in paces) else ()
    return Verdict("healthy", summary, evidence=unseen, lost_ratio=0.0)
