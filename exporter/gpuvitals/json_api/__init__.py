"""The snapshot as JSON, for /json, /ws and `gpuvitals snapshot`."""

import os
from typing import Any

from gpuvitals.json_api.attribution import attribution_json
from gpuvitals.json_api.devices import device_json, driver_json
from gpuvitals.json_api.jobs import training_json
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.text import printable

SCHEMA_VERSION = 1


def snapshot_json(snapshot: Snapshot, settings: Settings) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "simulated": snapshot.simulated,
        "hostname": printable(os.environ.get("NODE_NAME") or os.uname().nodename),
        "sample_interval_ms": round(settings.sample_interval * 1000),
        "last_update_ms": int(snapshot.taken_at * 1000),
        "gpu_utilization": [
            {
                "key": f"{process.pid}:{device.index}",
                "current_bytes": process.memory_bytes,
                "peak_bytes": process.peak_bytes,
            }
            for device in snapshot.devices
            for process in device.processes or ()
            if process.memory_bytes is not None
        ],
        "failed_stages": list(snapshot.failed_stages),
        "driver": driver_json(snapshot.driver),
        "devices": [device_json(device, snapshot.ownership) for device in snapshot.devices],
        "attribution": attribution_json(snapshot.ownership),
        **training_json(snapshot.training),
    }
