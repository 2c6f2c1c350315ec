"""Replays three real slow jobs through the verdicts, beside their authors' own analysis.

python -m benchmarks.straggler_traces FOLDER

FOLDER has `timeline-*.json.gz` and `result-*.json` of ByteDance's study of stragglers
(github.com/ByteDance-Seed/StragglerAnalysis, arXiv 2505.05713). The causes below are theirs.

A trace has one worker for each data-parallel rank of each stage, and each becomes a rank here. The
verdicts get only what the probe would report: a step's length, its pause in the garbage collector,
and its waiting, which is all the time in which the worker computes nothing.
"""

import argparse
import gzip
import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES
from gpuvitals.jobs.verdicts.state import GroupState, GroupStep, RankState, StepRecord
from gpuvitals.probe.collectives.timeline import covered
from gpuvitals.probe.formats.layout import StepFlag, StepTotals
from gpuvitals.settings import Settings

# The published cause, as a state, a cause and ranks.
PUBLISHED = {
    "AR": ("straggler", "compute", (0,)),
    "SE": ("slow", "imbalance", ()),
    "ST": ("slow", "stage", (6, 7)),
}
TOLERANCE = 0.05


def intervals_by_step(path, replicas):
    """For each step and rank, the microseconds of each thread's events, and of collections."""
    events = json.loads(gzip.decompress(path.read_bytes()))
    threads = {
        (event["pid"], event["tid"]): re.match(r"PP rank (\d+), .*, (\S+)", event["args"]["name"])
        for event in events
        if event["name"] == "thread_name"
    }
    steps = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for event in events:
        if event["ph"] == "X":
            stage, thread = threads[event["pid"], event["tid"]].groups()
            rank = steps[event["args"]["step"]][int(stage) * replicas + event["pid"]]
            interval = (round(event["ts"]), round(event["ts"] + event["dur"]))
            rank[thread].append(interval)
            if event["name"] == "gc":
                rank["gc"].append(interval)
    return [steps[number] for number in sorted(steps)]


def rank_state(rank, number, replicas, stages):
    first = rank - rank % replicas
    groups = (
        GroupState("dp", replicas, number, number, first_rank=first, spacing=1),
        GroupState("pp", stages, 0, first_rank=rank - first, spacing=replicas, transfers=number),
    )
    return RankState(rank, steps=number, groups=groups)


def replay(steps, replicas, stages):
    """Yields the job's view after each step."""
    watch, now, size = None, 0.0, replicas * stages
    for number, ranks in enumerate(steps, 1):
        spans = [span for rank in ranks.values() for spans in rank.values() for span in spans]
        length = max(end for _, end in spans) - min(start for start, _ in spans)
        records, totals = {}, {}
        for rank, threads in ranks.items():
            work = covered(threads["compute"])
            reducing = covered(threads["compute"] + threads["dp-comm"]) - work
            groups = {"dp": GroupStep(reducing / 1e6, 0)}
            records[rank] = [StepRecord(number, length / 1e6, 0, (length - work) / 1e6, groups)]
            gc, flags = 1000 * covered(threads["gc"]), StepFlag.TIMED | StepFlag.ON_GPU
            totals[rank] = [StepTotals(number, 1000 * length, gc=gc, flags=flags)]
        states = tuple(rank_state(rank, number, replicas, stages) for rank in range(size))
        job = LocalJob("trace", size, states, records, totals=totals)
        watch = watch or JobWatch(job, Settings(), DEFAULT_RULES, None)
        now += length / 1e6
        yield watch.update(job, now)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, published in PUBLISHED.items():
        result = json.loads((folder / f"result-{name}.json").read_bytes())
        shape = result["job_meta"]["dp_size"], result["job_meta"]["pp_size"]
        steps = intervals_by_step(folder / f"timeline-{name}.json.gz", shape[0])
        views = list(replay(steps, *shape))
        said = Counter((v.verdict.state, v.verdict.cause, v.verdict.ranks) for v in views)
        last = views[-1]
        theirs, ours = 1 - 1 / result["blocking_slowdown"], sum(x.ratio for x in last.losses)
        is_right = (last.verdict.state, last.verdict.cause, last.verdict.ranks) == published
        print(f"{name}: {last.verdict.state}: {last.verdict.summary}")
        print(f"  {'met' if is_right else 'MISSED'}: the published cause is {published}")
        print(f"  verdicts after each of {len(views)} steps: {dict(said)}")
        parts = ", ".join(f"{loss.cause} {loss.ratio:.1%}" for loss in last.losses)
        word = "met" if abs(ours - theirs) <= TOLERANCE else "MISSED"
        print(f"  {word}: a loss of {ours:.1%} ({parts}), against the authors' {theirs:.1%}")


if __name__ == "__main__":
    main()
