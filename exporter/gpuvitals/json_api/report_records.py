"""A job's lasting report. Stored reports of every version must decode, so new keys get defaults."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from gpuvitals.json_api.job_records import GapJson, JobJson, VerdictJson
from gpuvitals.json_api.owners import OwnerJson, WorkloadJson
from gpuvitals.json_api.records import doc

REPORT_VERSION = 1

_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class PeriodJson(Struct):
    """A stretch of time in which the verdict kept its state, cause and ranks."""

    from_unix_ms: int
    until_unix_ms: int
    verdict: Annotated[VerdictJson, doc("As it was when the job lost most, or else at the end.")]
    attempt: Annotated[int, doc("How often the launcher had restarted the job.")] = 0


class GpuFaultJson(Struct):
    at_unix_ms: Annotated[int, doc("When it was first seen during the job.")]
    code: Annotated[str, doc("Such as XID 79, or a reason of the GPU's health.")]
    detail: str


class UsedGpuJson(Struct):
    """A GPU that the job used."""

    host: str
    uuid: str
    index: int
    name: str
    energy_joules: Annotated[float | None, doc("Of the whole GPU, while the job ran.")] = None
    energy_counter_joules: Annotated[float | None, doc("The driver's last total.")] = None
    peak_memory_bytes: Annotated[int | None, doc("The most that the job held, by NVML.")] = None
    faults: list[GpuFaultJson] = []


class ReportJson(JobJson, kw_only=True):
    """The job over its whole life. Its latencies and breakdown are those of `host`'s ranks."""

    report_version: int
    updated_at_unix_ms: int
    host: Annotated[str, doc("The node that the report was written on.")]
    uid: Annotated[int, doc("Tells apart the jobs of different users that share an id.")]
    owner: OwnerJson
    attempt: int
    gatherer: Annotated[bool, doc("Whether this node's exporter made the verdict.")]
    timeline: list[PeriodJson]
    timeline_omitted: Annotated[int, doc("Periods left out of its middle, for size.")] = 0
    gpus: Sequence[UsedGpuJson] = ()
    simulated: bool = False


class BriefVerdictJson(Struct, gc=False):
    state: str
    ranks: list[int]
    cause: str | None
    summary: str
    lost_ratio: float | None = None


class BriefLossJson(Struct, gc=False):
    cause: str
    ratio: Annotated[float, Meta(ge=0, le=1)] | None = None


class ListedJobJson(Struct, gc=False):
    """A row of `gpuvitals jobs` and of /reports. Any report decodes as one."""

    job_id: str
    running: bool
    verdict: BriefVerdictJson
    world_size: _Int64 | None = None
    started_at_unix_ms: _Int64 | None = None
    ended_at_unix_ms: Annotated[_Int64 | None, doc("Null too where the end was not seen.")] = None
    updated_at_unix_ms: Annotated[_Int64 | None, doc("Null unless it comes from a report.")] = None
    report_version: int | None = None
    owner: OwnerJson = field(default_factory=OwnerJson)
    workload: WorkloadJson | None = None
    goodput_ratio: float | None = None
    losses: Sequence[BriefLossJson] = ()
    missing: Sequence[GapJson] = ()
    host: str | None = None
    uid: int | None = None
    attempt: int = 0
    gatherer: bool = True
    simulated: bool = False
