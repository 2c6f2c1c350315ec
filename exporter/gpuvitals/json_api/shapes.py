"""Short spellings of JSON Schema."""

from typing import Any

Schema = dict[str, Any]


def value(kind: str, description: str) -> Schema:
    return {"type": kind, "description": description}


def nullable(kind: str, description: str) -> Schema:
    return {"type": [kind, "null"], "description": description}


def record(properties: dict[str, Schema]) -> Schema:
    """An object that always has these keys. Later releases may add more."""
    return {"type": "object", "required": list(properties), "properties": properties}


def array(items: Schema, description: str) -> Schema:
    return {"type": "array", "description": description, "items": items}
