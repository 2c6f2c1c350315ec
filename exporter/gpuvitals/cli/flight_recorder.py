"""`why --flight-recorder`: the verdict on a hang from torch's own dumps."""

from __future__ import annotations

import json
import os

from gpuvitals.jobs.flight_recorder.verdict import judge_dumps
from gpuvitals.json_api.job_records import GapJson, SequenceJson
from gpuvitals.json_api.jobs import verdict_record
from gpuvitals.json_api.records import Json, as_dict, copy_as
from gpuvitals.ui.flight_recorder import explain_dumps
from gpuvitals.util.text import printable


def show(folder: str, as_json: bool, all_ranks: bool) -> int:
    job = job_json(folder)
    print(json.dumps(job, indent=2) if as_json else "\n".join(explain_dumps(job, all_ranks)))
    return 0


def job_json(folder: str) -> Json:
    """Has those keys of a job in /json that dumps can fill."""
    job = judge_dumps(folder)
    gap = GapJson(job.missing, None, "there is no dump", "copy the dumps of every node here")
    return {
        "job_id": printable(os.path.basename(os.path.abspath(folder))),
        "world_size": job.world_size,
        "verdict": as_dict(verdict_record(job.verdict)),
        "missing": [as_dict(gap)] if job.missing else [],
        "ranks": [
            {
                "rank": rank.rank,
                "phase": rank.phase,
                "sequence": [
                    as_dict(copy_as(SequenceJson, group, group=group.name)) for group in rank.groups
                ],
            }
            for rank in job.ranks
        ],
    }
