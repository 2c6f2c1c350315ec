"""Reads a pickle that holds only plain data.

The standard unpickler is not used, even with `find_class` closed, because a few bytes can still
make it take gigabytes or overflow the C stack. `pickletools` parses the file, and this builds the
value: numbers, text, lists, tuples, and dicts whose keys are text.
"""

from __future__ import annotations

import pickletools
from typing import Any

_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "NONE"),
}
_EMPTY: dict[str, Any] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_BOOLEANS = {"NEWTRUE": True, "NEWFALSE": False}
_ITEMS_TAKEN = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_ITEMS_FROM_MARK = ("APPENDS", "SETITEMS", "TUPLE")
_MAX_OBJECTS = 4_000_000  # Each may take a byte in the file, and 64 in memory.


def loads(data: bytes) -> Any:
    """Raises ValueError, with the reason, for anything else."""
    try:
        return _build(data)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("it is a damaged pickle") from error


def _build(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    objects = 0
    for opcode, argument, position in pickletools.genops(data):
        name = opcode.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _VALUES:
            stack.append(argument)
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _ITEMS_FROM_MARK or name in _ITEMS_TAKEN:
            start = marks.pop() if name in _ITEMS_FROM_MARK else -_ITEMS_TAKEN[name]
            items = stack[start:]
            del stack[start:]
            _collect(name, stack, items)
            objects += name.startswith("TUPLE")
        elif name in _EMPTY:
            stack.append(_EMPTY[name]())
            objects += 1
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _BOOLEANS:
            stack.append(_BOOLEANS[name])
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds more than plain data ({name} at byte {position})")
        if objects + len(memo) > _MAX_OBJECTS:
            raise ValueError(f"it holds over {_MAX_OBJECTS:,} objects")
    return stack[-1]


def _collect(name: str, stack: list[Any], items: list[Any]) -> None:
    if name.startswith("TUPLE"):
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(type(key) is str for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise ValueError("it has a dict whose keys are not text")
