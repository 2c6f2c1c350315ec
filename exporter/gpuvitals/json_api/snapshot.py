"""The JSON of a whole snapshot."""

import os
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from gpuvitals.json_api import SCHEMA_VERSION
from gpuvitals.json_api.devices import DeviceJson, DriverJson, device_record, driver_record
from gpuvitals.json_api.job_records import TrainingJson
from gpuvitals.json_api.jobs import training_record
from gpuvitals.json_api.node import NodeJson, node_record
from gpuvitals.json_api.owners import AttributionJson, attribution_record
from gpuvitals.json_api.records import doc, with_keys
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.text import printable


class ProcessMemoryJson(Struct):
    key: Annotated[str, Meta(description="pid:index", pattern="^[0-9]+:[0-9]+$")]
    current_bytes: Annotated[int, doc("GPU memory that the process holds.")]
    peak_bytes: Annotated[int, doc("The most that it was seen to hold.")]


@with_keys(TrainingJson.__annotations__)
class SnapshotJson(Struct):
    schema_version: Annotated[int, Meta(extra_json_schema={"const": SCHEMA_VERSION})]
    simulated: Annotated[bool, doc("True for `gpuvitals demo`: nothing here was measured.")]
    hostname: Annotated[str, doc("NODE_NAME if that is set, else the host name.")]
    sample_interval_ms: Annotated[int, doc("How often a new snapshot is due.")]
    last_update_ms: Annotated[int, doc("When this snapshot was taken, in Unix time.")]
    gpu_utilization: Annotated[
        list[ProcessMemoryJson], doc("Despite its name, memory per process and GPU, where known.")
    ]
    failed_stages: Annotated[list[str], doc("Parts of this sample that failed, and so are empty.")]
    driver: DriverJson
    devices: Annotated[list[DeviceJson], doc("Every GPU seen since the start, down or not.")]
    attribution: AttributionJson
    node: NodeJson


def record_of(snapshot: Snapshot, settings: Settings) -> SnapshotJson:
    return SnapshotJson(
        schema_version=SCHEMA_VERSION,
        simulated=snapshot.simulated,
        hostname=printable(os.environ.get("NODE_NAME") or os.uname().nodename),
        sample_interval_ms=round(settings.sample_interval * 1000),
        last_update_ms=int(snapshot.taken_at * 1000),
        gpu_utilization=[
            ProcessMemoryJson(f"{p.pid}:{gpu.index}", p.memory_bytes, p.peak_bytes or 0)
            for gpu in snapshot.devices
            for p in gpu.processes or ()
            if p.memory_bytes is not None
        ],
        failed_stages=list(snapshot.failed_stages),
        driver=driver_record(snapshot.driver),
        devices=[device_record(device, snapshot.ownership) for device in snapshot.devices],
        attribution=attribution_record(snapshot.ownership),
        node=node_record(snapshot.node),
        **asdict(training_record(snapshot.training)),
    )
