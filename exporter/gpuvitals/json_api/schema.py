"""The JSON Schema of the snapshot."""

from gpuvitals.json_api import SCHEMA_VERSION
from gpuvitals.json_api.attribution import ATTRIBUTION_SCHEMA
from gpuvitals.json_api.devices import DEVICE_SCHEMA, DRIVER_SCHEMA
from gpuvitals.json_api.jobs import SCHEMA_PROPERTIES
from gpuvitals.json_api.shapes import Schema, array, record, value

_PROCESS_MEMORY = record(
    {
        "key": {**value("string", "pid:index"), "pattern": "^[0-9]+:[0-9]+$"},
        "current_bytes": value("integer", "GPU memory that the process holds."),
        "peak_bytes": value("integer", "The most that it was seen to hold."),
    }
)

SNAPSHOT_SCHEMA: Schema = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "gpuvitals snapshot",
    **record(
        {
            "schema_version": {"const": SCHEMA_VERSION},
            "simulated": value("boolean", "True for `gpuvitals demo`: nothing here was measured."),
            "hostname": value("string", "NODE_NAME if that is set, else the host name."),
            "sample_interval_ms": value("integer", "How often a new snapshot is due."),
            "last_update_ms": value("integer", "When this snapshot was taken, in Unix time."),
            "gpu_utilization": array(
                _PROCESS_MEMORY, "Despite its name, memory per process and GPU, where known."
            ),
            "failed_stages": array(
                {"type": "string"}, "Parts of this sample that raised an error, and so are empty."
            ),
            "driver": DRIVER_SCHEMA,
            "devices": array(DEVICE_SCHEMA, "Every GPU seen since the start, down or not."),
            "attribution": ATTRIBUTION_SCHEMA,
            **SCHEMA_PROPERTIES,
        }
    ),
}
