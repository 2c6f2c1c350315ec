"""Decodes a page word by word, independently of the exporter's reader.

It imports only the layout, so that jobs on any Python can use it on their own page.
"""

import array
import json
import zlib
from pathlib import Path

from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Device, Group, Header, Series, Step


class Page:
    def __init__(self, data):
        self.data = bytes(data)
        self._words = array.array("q", self.data)
        self.header = self._row(Header, 0)
        self.identity = self.note(layout.IDENTITY)
        self.parts = self.note(layout.PARTS)
        self.stack = self.note(layout.STACK).get("frames", [])
        catalogue = self.note(layout.CATALOGUE)
        self.groups = self._table(catalogue["groups"], Group, layout.GROUPS_AT, layout.GROUP_WORDS)
        self.devices = self._table(
            catalogue["devices"], Device, layout.DEVICES_AT, layout.DEVICE_WORDS
        )
        slots = self._words[layout.REGIONS.signals_at :]
        self.signals = {row["name"]: slots[n] for n, row in enumerate(catalogue["signals"])}
        self.all_series = self._table(
            catalogue["series"], Series, layout.SERIES_AT, layout.SERIES_WORDS
        )

    def note(self, note):
        start = note.offset * layout.WORD
        length, checksum = layout.NOTE_HEAD.unpack_from(self.data, start)
        text = self.data[start + layout.NOTE_HEAD.size :][:length]
        assert zlib.crc32(text) == checksum
        return json.loads(text or b"{}")

    def _row(self, fields, at):
        return {field.name.lower(): self._words[at + field] for field in fields}

    def _table(self, entries, fields, at, width):
        return [
            {**entry, **self._row(fields, at + slot * width), "at": at + slot * width}
            for slot, entry in enumerate(entries)
        ]

    def series(self, kind, **labels):
        wanted = {"kind": kind, **labels}.items()
        return next((series for series in self.all_series if wanted <= series.items()), None)

    def seconds(self, kind, **labels):
        """Every observation, in order of size, as its bucket's value."""
        series = self.series(kind, **labels)
        if series is None:
            return []
        counts = self._words[series["at"] + Series.BUCKETS :][: layout.BUCKET_COUNT]
        return [layout.bucket_seconds(i) for i, count in enumerate(counts) for _ in range(count)]

    @property
    def timed_steps(self):
        """The ring's entries, by step number."""
        count, steps = self.header["timed_steps"], {}
        for index in range(max(count - layout.RING_STEPS, 0), count):
            at = layout.RING_AT + index % layout.RING_STEPS * layout.STEP_WORDS
            cells = self._words[at + Step.GROUPS : at + layout.STEP_WORDS]
            groups = [
                {"collective_time": cells[2 * slot], "bytes": cells[2 * slot + 1]}
                for slot in range(len(self.groups))
            ]
            steps[self._words[at]] = {**self._row(Step, at), "groups": groups}
        return steps

    def step(self, number):
        return self.timed_steps[number]

    def failed_parts(self):
        return {name: p["reason"] for name, p in self.parts.items() if p["status"] == "failed"}


def read_pages(folder):
    pages = [Page(path.read_bytes()) for path in Path(folder).glob("*" + layout.PAGE_SUFFIX)]
    return sorted(pages, key=lambda page: page.identity["rank"])
