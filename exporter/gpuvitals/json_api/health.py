"""A device's health, throttling and XIDs as JSON, beside their schema."""

from typing import Any

from gpuvitals.devices.health.model import HEALTH_STATES, XID_SOURCES, Health, Xid
from gpuvitals.devices.health.throttle import REASON_BITS, active_reasons
from gpuvitals.devices.health.xid_catalogue import SEVERITIES, describe
from gpuvitals.devices.model import Device
from gpuvitals.json_api.shapes import Schema, array, nullable, record, value


def health_json(device: Device) -> dict[str, Any]:
    throttling_known = "clock_events_mask" in device.readings
    return {
        "health": device.health and _state_json(device.health),
        "throttle_reasons": list(active_reasons(device.readings)) if throttling_known else None,
        "xids": [_xid_json(xid) for xid in device.xids],
        "xid_sources": list(device.xid_sources),
    }


def _state_json(health: Health) -> dict[str, Any]:
    return {
        "state": health.state,
        "reasons": [
            {"code": reason.code, "state": reason.state, "detail": reason.detail}
            for reason in health.reasons
        ],
    }


def _xid_json(xid: Xid) -> dict[str, Any]:
    return {
        "code": xid.code,
        "count": xid.count,
        "last_seen_unix_ms": int(xid.last_seen_at * 1000),
        **describe(xid.code)._asdict(),
    }


_STATE = {"enum": list(HEALTH_STATES)}
_REASON = record(
    {
        "code": value("string", "As in the metrics."),
        "state": _STATE,
        "detail": value("string", "What is wrong, and the remedy."),
    }
)
_XID = record(
    {
        "code": value("integer", "The XID."),
        "count": value("integer", "How often it was seen."),
        "last_seen_unix_ms": value("integer", "When it last happened."),
        "severity": {"enum": list(SEVERITIES)},
        "meaning": value("string", "What it means."),
        "action": value("string", "What to do."),
    }
)
HEALTH_PROPERTIES: dict[str, Schema] = {
    "health": {
        **record({"state": _STATE, "reasons": array(_REASON, "The worst first.")}),
        **nullable("object", "Null where nothing is known."),
    },
    "throttle_reasons": {
        **nullable("array", "Why clocks are lowered now."),
        "items": {"enum": list(REASON_BITS)},
    },
    "xids": array(_XID, "One for each code seen."),
    "xid_sources": array({"enum": list(XID_SOURCES)}, "What watches this GPU for XIDs."),
}
