"""Prints the outcomes of runs, and holds them against the targets."""

import statistics

from benchmarks.accuracy.scenarios import MANY_COLLECTIVES, NOT_DRAWN
from benchmarks.accuracy.score import STRAGGLER_LIMIT, outcome, prompt_limit

RIGHT_SHARE = 0.95
LATENESS_TOLERANCE = 0.15
# By family, the seconds within which a verdict is prompt.
_PROMPT = {
    "late rank": 10,
    "late rank, 500 collectives": STRAGGLER_LIMIT,
    "slow network": 10,
    "hang, from the threshold": 2,
    "hang, from an earlier timeout": 10,
    "exit": 10,
    "healthy": None,
}


def report(recordings, every_run=False):
    outcomes = [outcome(recording) for recording in recordings]
    yield from _table(outcomes)
    yield ""
    yield from _targets(outcomes)
    layouts = sorted({o.scenario.layout for o in outcomes})
    parts = {name: [o for o in outcomes if o.scenario.layout == name] for name in layouts}
    if ahead := [o for o in outcomes if o.scenario.lead]:
        parts["hosts that run ahead"] = ahead
    counts = (f"{name} {sum(o.right for o in runs)}/{len(runs)}" for name, runs in parts.items())
    yield f"right, by kind of job: {', '.join(counts)}"
    if any(o.scenario.backend == "nccl" for o in outcomes):
        yield f"not drawn, since they cannot be seen: {NOT_DRAWN}"
    loads = [recording.load for recording in recordings]
    yield f"load average: median {statistics.median(loads):.1f}, highest {max(loads):.1f}"
    for o in outcomes:
        is_off = abs(o.lateness_error or 0) > LATENESS_TOLERANCE
        if every_run or not o.right or is_off or _is_named_late(o):
            yield _describe(o)


def _is_named_late(o):
    return o.step_seconds is not None and o.delay > prompt_limit(o.step_seconds)


def _family(plan):
    if plan.layout == MANY_COLLECTIVES:
        return "late rank, 500 collectives"
    if plan.state == "straggler":
        return "slow network" if plan.kind == "slow_network" else "late rank"
    if plan.state == "hung":
        return "hang, from an earlier timeout" if plan.fails_first else "hang, from the threshold"
    return "exit" if plan.state == "failed" else "healthy"


def _table(outcomes):
    yield "| Fault | Runs | Right | Right and prompt | Median time | Longest |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for family, limit in _PROMPT.items():
        runs = [o for o in outcomes if _family(o.scenario) == family]
        delays = [o.delay for o in runs if o.right and o.delay is not None]
        times = "- | - | -"
        if delays:
            prompt = f"{sum(delay <= limit for delay in delays)}, within {limit:.0f} s"
            times = f"{prompt} | {statistics.median(delays):.1f} s | {max(delays):.1f} s"
        yield f"| {family} | {len(runs)} | {sum(o.right for o in runs)} | {times} |"


def _targets(outcomes):
    def line(met, text):
        return f"{'met' if met else 'MISSED'}: {text}"

    # Healthy runs have no rank or cause to get right, and must not pad this share.
    if faulty := [o for o in outcomes if o.scenario.state != "healthy"]:
        right = sum(o.right for o in faulty)
        text = f"the right rank and cause in {right} of {len(faulty)} runs with a fault"
        yield line(right >= RIGHT_SHARE * len(faulty), text)
    if errors := [abs(o.lateness_error) for o in outcomes if o.lateness_error is not None]:
        close = sum(error <= LATENESS_TOLERANCE for error in errors)
        yield line(
            close == len(errors),
            f"lateness within {LATENESS_TOLERANCE:.0%} of the truth for {close} of {len(errors)} "
            f"named ranks (median error {statistics.median(errors):.1%}, worst {max(errors):.1%})",
        )
    if steady := [o for o in outcomes if o.step_seconds is not None]:
        prompt = sum(not _is_named_late(o) for o in steady)
        text = f"a steady straggler within 5 s or 10 steps in {prompt} of {len(steady)} runs"
        yield line(prompt == len(steady), text)
    false = sum(bool(o.false) for o in outcomes)
    yield line(not false, f"a false verdict in {false} of {len(outcomes)} runs")
    if many := [o for o in outcomes if o.scenario.layout == MANY_COLLECTIVES]:
        right = sum(o.right for o in many)
        text = f"named within {STRAGGLER_LIMIT:.0f} s in {right} of {len(many)} runs"
        yield line(right == len(many), f"with 500 collectives in a step, {text}")


def _describe(o):
    plan = o.scenario
    job = f"{plan.layout}, {plan.kind}, rank {plan.rank}, lead {plan.lead}"
    job += {"straggler": f", {plan.size:.0%}", "hung": f", timeout {plan.timeout} s"}.get(
        plan.state, ""
    )
    facts = ["right" if o.right else "WRONG"]
    if o.delay is not None:
        facts.append(f"named after {o.delay:.1f} s")
    if o.step_seconds is not None:
        facts.append(f"which is {o.delay / o.step_seconds:.1f} steps")
    if o.true_lateness is not None:
        facts.append(f"truly {1000 * o.true_lateness:.0f} ms late")
    if o.lateness_error is not None:
        facts.append(f"lateness is off by {o.lateness_error:+.0%}")
    if not o.right:
        facts += [f"false: {o.false}", f"last: {o.last and o.last.summary}"]
    return f"seed {plan.seed} ({job}): {'; '.join(facts)}"
