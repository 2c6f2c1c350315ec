"""The one declaration of the JSON. Its records give the encoder, the validation and the schema."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from gpuvitals.json_api.records import Json, as_dict

if TYPE_CHECKING:
    from gpuvitals.json_api.snapshot import SnapshotJson
    from gpuvitals.sampling.snapshot import Snapshot
    from gpuvitals.settings import Settings

SCHEMA_VERSION = 1


class HistoryJson(Struct):
    """The answer of /history."""

    schema_version: int
    now_ms: int
    times_ms: list[int]
    devices: dict[str, dict[str, list[float | None]]]  # By UUID and reading, one for each time.


def snapshot_record(snapshot: Snapshot, settings: Settings) -> SnapshotJson:
    """The answer of /json, each message of /ws, and the output of `gpuvitals snapshot`."""
    from gpuvitals.json_api.snapshot import record_of  # Many exporters are only ever scraped.

    return record_of(snapshot, settings)


def snapshot_json(snapshot: Snapshot, settings: Settings) -> Json:
    return as_dict(snapshot_record(snapshot, settings))
