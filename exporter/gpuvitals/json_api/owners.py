"""Owners, and how well they could be found."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuvitals.json_api.records import copy_as, doc
from gpuvitals.workloads.model import REMEDIES, UNRESOLVED_KINDS, Owner, Ownership, Workload

_KINDS = Meta(extra_json_schema={"properties": {k: {"type": "integer"} for k in UNRESOLVED_KINDS}})


class WorkloadJson(Struct):
    """A job as its scheduler and its owner know it. What is unknown is empty."""

    kind: Annotated[str, doc("The scheduler or its kind of object, such as slurm.")] = ""
    id: Annotated[str, doc("What the scheduler's tools take, such as 4715_7.")] = ""
    name: str = ""
    account: Annotated[str, doc("Who is charged for it.")] = ""
    user: str = ""


class OwnerJson(Struct, omit_defaults=True):
    """Who runs a process or holds a GPU. What is unknown or does not apply is left out."""

    namespace: str = ""
    pod: str = ""
    container: str = ""
    slurm_job_id: str = ""
    user: str = ""
    pod_uid: str = ""
    workload: WorkloadJson | None = None
    labels: Annotated[dict[str, str], doc("The pod's that --kubernetes.pod-label names.")] = {}


class SourceJson(Struct):
    name: Annotated[str, doc("kubelet, api_server, job_mapping or processes.")]
    up: Annotated[bool, doc("Whether it works.")]
    reason_code: Annotated[str | None, doc("Why it does not, as in the metrics.")]
    reason: Annotated[str | None, doc("The same as a sentence, with the remedy.")]


class AttributionJson(Struct):
    sources: Annotated[list[SourceJson], doc("Where owners are read from on this machine.")]
    unresolved: Annotated[
        dict[str, int], doc("How many allocations and processes lack an owner, by kind."), _KINDS
    ]


def workload_record(workload: Workload | None) -> WorkloadJson | None:
    return copy_as(WorkloadJson, workload) if workload else None


def owner_record(owner: Owner) -> OwnerJson:
    workload = workload_record(owner.workload)
    return copy_as(OwnerJson, owner, workload=workload, labels=dict(owner.labels))


def attribution_record(ownership: Ownership) -> AttributionJson:
    sources = [
        SourceJson(name, state.up, state.reason or None, REMEDIES.get(state.reason))
        for name, state in ownership.sources.items()
    ]
    return AttributionJson(sources, dict(ownership.unresolved))
