"""What the records of the JSON are declared and encoded with."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Meta, Struct

Json = dict[str, Any]
R = TypeVar("R", bound=Struct)

# The default of a key that cannot be null. If a peer leaves the key out, so does this exporter.
OMITTED: Any = msgspec.UNSET


def doc(description: str) -> Meta:
    return Meta(description=description)


def one_of(names: Iterable[str | None]) -> Meta:
    """Lists the names in the schema. Decoding takes any other too, as a newer peer may send it."""
    return Meta(extra_json_schema={"enum": list(names)})


def with_keys(types: Mapping[str, Any], *default: None) -> Callable[[type[R]], type[R]]:
    """A class decorator that appends keys to a record, such as one for each row of a table."""
    fields: Any = [(key, annotation, *default) for key, annotation in types.items()]
    return lambda base: msgspec.defstruct(base.__name__, fields, bases=(base,), kw_only=True)  # type: ignore[return-value]


def copy_as(record: type[R], source: object, **given: object) -> R:
    """Fills each key that is not given from the source's attribute of the same name."""
    copied = {key: getattr(source, key) for key in record.__struct_fields__ if key not in given}
    return record(**copied, **given)


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A reason may quote a path that is not UTF-8.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, allow_nan=False)
        return text.encode(errors="replace")


def as_dict(record: Struct) -> Json:
    """The record as a client reads it, made of dicts and lists."""
    document: Json = json.loads(encode(record))
    return document
