"""The list of a job's nodes: each one's exporter address and ranks. Always untrusted."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

VERSION = 1
MAX_BYTES = 32768
MAX_NODES = 4096
MAX_RANKS = 131072
_MAX_INFLATED = 1 << 20
_ADDRESS = r"(?:[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]):[0-9]{1,5}"
_NETWORK = r"[0-9a-f]{0,16}"
_ENTRY = re.compile(rf"([0-9]{{1,6}}) ({_ADDRESS}) ({_NETWORK})".encode())


class Node(NamedTuple):
    address: str  # host:port
    network: str  # for a loopback address, the network namespace in which it holds
    ranks: tuple[int, ...]


class Roster(NamedTuple):
    nodes: tuple[Node, ...] = ()  # by lowest rank
    dropped: int = 0  # entries of the store that made no sense

    @property
    def size(self) -> int:
        return sum(len(node.ranks) for node in self.nodes)


def is_address(text: object) -> bool:
    if not isinstance(text, str) or not re.fullmatch(_ADDRESS, text):
        return False
    return 0 < int(text.rpartition(":")[2]) < 65536


def entry(rank: int, address: str, network: str) -> bytes:
    return f"{rank} {address} {network}".encode()


def from_entries(entries: Iterable[bytes], world_size: int) -> Roster:
    """The first valid entry of each rank counts; the rest are dropped."""
    places: dict[int, tuple[str, str]] = {}
    dropped = 0
    for line in entries:
        match = _ENTRY.fullmatch(line)
        rank = int(match[1]) if match else world_size
        if match and rank < world_size and rank not in places and is_address(match[2].decode()):
            places[rank] = (match[2].decode(), match[3].decode())
        else:
            dropped += 1
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(places):
        ranks.setdefault(places[rank], []).append(rank)
    nodes = tuple(Node(*place, tuple(members)) for place, members in ranks.items())
    return Roster(nodes, dropped)


def encode(roster: Roster) -> bytes:
    """At most MAX_BYTES: the last nodes of a job too large for that are dropped, and counted."""
    keep = min(len(roster.nodes), MAX_NODES)
    while True:
        nodes = [[node.address, node.network, _runs(node.ranks)] for node in roster.nodes[:keep]]
        dropped = roster.dropped + len(roster.nodes) - keep
        text = json.dumps([VERSION, dropped, nodes], separators=(",", ":")).encode()
        data = zlib.compress(text)
        if len(data) <= MAX_BYTES and len(text) <= _MAX_INFLATED:
            return data
        keep = keep * 9 // 10


def decode(data: bytes, world_size: int) -> Roster:
    """Raises ValueError for anything that `encode` would not have written."""
    if len(data) > MAX_BYTES:
        raise ValueError("the roster is too large")
    try:
        version, dropped, rows = json.loads(zlib.decompressobj().decompress(data, _MAX_INFLATED))
        if version != VERSION or len(rows) > MAX_NODES:
            raise ValueError("the roster has another version, or too many nodes")
        if type(dropped) is not int or not 0 <= dropped < 2**32:
            raise ValueError("the roster has a bad count")
        seen: set[int] = set()
        nodes = [_node(row, min(world_size, MAX_RANKS), seen) for row in rows]
    except (zlib.error, TypeError, RecursionError, OverflowError) as error:
        raise ValueError("the roster is malformed") from error
    return Roster(tuple(sorted(nodes, key=lambda node: node.ranks[0])), dropped)


def _runs(ranks: Sequence[int]) -> list[list[int]]:
    """[first, count, stride] runs, which keep block and round-robin placements short."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = [2, rank - runs[-1][0]]
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([rank, 1, 1])
    return runs


def _node(row: Any, world_size: int, seen: set[int]) -> Node:
    address, network, runs = row
    if not is_address(address) or not re.fullmatch(_NETWORK, network) or not runs:
        raise ValueError("the roster has a bad node")
    ranks: list[int] = []
    for first, count, stride in runs:
        run = range(first, first + count * stride, stride)
        if stride < 1 or not run or first < 0 or run[-1] >= world_size or not seen.isdisjoint(run):
            raise ValueError("the roster has a bad rank")
        seen.update(run)
        ranks.extend(run)
    return Node(address, network, tuple(sorted(ranks)))
