"""How well owners could be found, as JSON, beside its schema."""

from typing import Any

from gpuvitals.json_api.shapes import array, nullable, record, value
from gpuvitals.workloads.model import REMEDIES, UNRESOLVED_KINDS, Ownership


def attribution_json(ownership: Ownership) -> dict[str, Any]:
    return {
        "sources": [
            {
                "name": name,
                "up": state.up,
                "reason_code": state.reason or None,
                "reason": REMEDIES.get(state.reason),
            }
            for name, state in ownership.sources.items()
        ],
        "unresolved": dict(ownership.unresolved),
    }


_SOURCE = record(
    {
        "name": value("string", "kubelet, job_mapping or processes."),
        "up": value("boolean", "Whether it works."),
        "reason_code": nullable("string", "Why it does not, as in the metrics."),
        "reason": nullable("string", "The same as a sentence, with the remedy."),
    }
)
ATTRIBUTION_SCHEMA = record(
    {
        "sources": array(_SOURCE, "Where owners are read from on this machine."),
        "unresolved": {
            **value("object", "How many allocations and processes lack an owner, by kind."),
            "properties": {kind: {"type": "integer"} for kind in UNRESOLVED_KINDS},
        },
    }
)
