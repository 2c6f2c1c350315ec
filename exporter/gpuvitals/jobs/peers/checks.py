"""Checks for the values in a peer's JSON. Each returns a safe value or raises ValueError."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from gpuvitals.util.text import printable

T = TypeVar("T")

_MAX_SECONDS = 1e9
_MAX_ITEMS = 512
_TYPES = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


def count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("not a count")
    return value


def seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_SECONDS:
        raise ValueError("not a duration")
    return float(value)


def ratio(value: object) -> float:
    return min(seconds(value), 1.0)


def text(value: object, limit: int = 256) -> str:
    if type(value) is not str:
        raise ValueError("not text")
    return printable(value, limit)


def choice(value: Any, choices: Collection[T]) -> T:
    if value not in choices:
        raise ValueError("not a known name")
    return value  # type: ignore[no-any-return]


def optional(check: Callable[[Any], T], value: object) -> T | None:
    return None if value is None else check(value)


def several(check: Callable[[Any], T], value: object, limit: int) -> tuple[T, ...]:
    if type(value) is not list or len(value) > limit:
        raise ValueError("not a short list")
    return tuple(map(check, value))


def conforming(value: Any, schema: Mapping[str, Any]) -> Any:
    """A printable copy of what one of our own JSON Schemas describes, without anything else."""
    if "enum" in schema:
        return choice(value, schema["enum"])
    kinds = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    if not any(type(value) in _TYPES[kind] for kind in kinds):
        raise ValueError("a value is of the wrong type")
    if isinstance(value, dict):
        known = schema.get("properties", {})
        return {key: conforming(item, known[key]) for key, item in value.items() if key in known}
    if isinstance(value, list):
        return list(several(lambda item: conforming(item, schema["items"]), value, _MAX_ITEMS))
    if isinstance(value, (int, float)) and not abs(value) < 2**63:
        raise ValueError("a number is impossible")
    return text(value) if isinstance(value, str) else value
