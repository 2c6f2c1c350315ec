"""What the scheduler calls the job, from the variables that it gave this process."""

from __future__ import annotations

import os
from collections.abc import Mapping

# The identity's note is small, and so these count bytes.
_MAX_NAME, _MAX_OTHER = 128, 48


def from_environment(environ: Mapping[str, str]) -> dict[str, str] | None:
    """The keys are fields of the exporter's `Workload`. The user is left for the kernel to say."""
    job = environ.get("SLURM_JOB_ID")
    if not job:
        return _from_kubernetes(environ)
    array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
    fields = {
        "kind": "slurm",
        "id": f"{array}_{task}" if array and task else job,
        "name": environ.get("SLURM_JOB_NAME", ""),
        "account": environ.get("SLURM_JOB_ACCOUNT", ""),
    }
    return {k: _cut(text, _MAX_NAME if k == "name" else _MAX_OTHER) for k, text in fields.items()}


def _from_kubernetes(environ: Mapping[str, str]) -> dict[str, str] | None:
    """The chart's policy sets this to KIND/NAME. The namespace is left for the node to say."""
    kind, _, name = environ.get("GPUVITALS_WORKLOAD", "").partition("/")
    if not (kind and name):
        return None
    return {"kind": _cut(kind, _MAX_OTHER), "name": _cut(name, _MAX_NAME)}


def _cut(text: str, size: int) -> str:
    return os.fsencode(text)[:size].decode(errors="replace")
