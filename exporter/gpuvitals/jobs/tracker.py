"""Turns one page into a `Rank` at each sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpuvitals.devices.model import CudaMemory
from gpuvitals.devices.model import Device as Gpu
from gpuvitals.jobs import progress
from gpuvitals.jobs.breakdown import StepAccount
from gpuvitals.jobs.cuda_memory import Claim
from gpuvitals.jobs.interruptions import InterruptionTracker
from gpuvitals.jobs.model import Breakdown, Rank, TorchMemory
from gpuvitals.jobs.pages.metadata import SeriesKey
from gpuvitals.jobs.pages.totals import Totals, compress, decompress
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.jobs.signals import read_signals
from gpuvitals.jobs.stoppage import StoppageReader
from gpuvitals.jobs.verdicts.state import GroupState, RankState
from gpuvitals.jobs.window import Window
from gpuvitals.probe.formats.layout import Device, Group, Header
from gpuvitals.workloads.model import NOBODY, Owner

CUDA_MEMORY_FRESH_FOR = 15.0
_OWNER_FRESH_FOR = 5.0

_Counts = tuple[Mapping[SeriesKey, Totals], Breakdown]


def _pack(counts: _Counts) -> Callable[[], _Counts]:
    series, breakdown = counts
    keys, data = tuple(series), compress(series.values())
    return lambda: (dict(zip(keys, decompress(data), strict=True)), breakdown)


class Gpus:
    """The node's GPUs, by what a rank can be matched on."""

    def __init__(self, devices: Sequence[Gpu]) -> None:
        self.index_of = {device.uuid: device.index for device in devices if device.uuid}
        self.of_pid: dict[int | None, list[str]] = {}
        for device in devices:
            for process in device.processes or ():
                self.of_pid.setdefault(process.pid, []).append(device.uuid)


class RankTracker:
    def __init__(
        self, page: WatchedPage, window: float, pid: int | None, node: str, procfs: str
    ) -> None:
        """`pid` is the one to show. Owners are looked up by the page's, which is the kernel's."""
        self.page = page
        self._pid, self._node = pid, node
        began_at = page.contents.header[Header.STARTED_AT] / 1e9
        self._window: Window[_Counts] = Window(window, began_at, ({}, Breakdown()), _pack)
        self._account = StepAccount()
        self._stoppage = StoppageReader(page, procfs)
        self._interruptions = InterruptionTracker(page)
        self._owner = self._file_owner = NOBODY
        self._owner_due = 0.0
        self._gpu_uuid = ""
        self._groups: tuple[GroupState, ...] | None = None
        self._progress_at = 0
        self._moved_at = 0.0

    def look_up_owner(
        self, owner_of: Callable[[int], Owner], user_of: Callable[[int], str | None], now: Moment
    ) -> None:
        pid = self.page.pid
        if pid is not None and self.page.ended_at is None and now.monotonic >= self._owner_due:
            self._owner_due = now.monotonic + _OWNER_FRESH_FOR
            owner = owner_of(pid)
            # A scheduler may forget a job's name before the job's ranks are gone.
            is_news = owner and (owner.workload or owner != self._owner)
            if is_news and self.page.is_alive(now):  # Still alive, so the pid was not reused.
                self._owner = owner
        if not self._owner:
            self._file_owner = Owner(user=user_of(self.page.uid) or str(self.page.uid))

    def rank(self, gpus: Gpus, now: Moment) -> Rank:
        contents = self.page.contents
        header, text = contents.header, contents.text
        breakdown = self._account.update(contents)
        before = self._window.advance(now.monotonic, (contents.series, breakdown))
        collectives: Counter[str] = Counter()
        for group, row in contents.group_rows():
            collectives[group.name] += max(row[Group.ENQUEUED], 0)
        lifetime = header[Header.HEARTBEAT_AT] - header[Header.STARTED_AT]
        return Rank(
            state=self._interruptions.add_to(
                self._stoppage.add_to(self._state(gpus, now), now), now
            ),
            local_rank=text.identity.local_rank,
            owner=self._owner or self._file_owner,
            started_at=header[Header.STARTED_AT_UNIX] / 1e9,
            run_id=text.identity.run_id,
            totals=contents.series,
            totals_before_window=before[0],
            breakdown=breakdown,
            breakdown_before_window=before[1],
            collectives=collectives,
            memory=self._memory(gpus),
            parts=text.parts,
            overhead_ratio=min(header[Header.OWN_COST] / lifetime, 1.0) if lifetime > 0 else None,
            stride=max(header[Header.STRIDE], 1),
            uid=self.page.uid,
            workload=text.identity.workload,
        )

    def cuda_memory(self, now: Moment) -> Iterator[Claim]:
        """The readings of cuMemGetInfo that are possible and recent."""
        if self.page.ended_at is None:
            for uuid, row in self.page.contents.device_rows():
                free, total = row[Device.CUDA_FREE], row[Device.CUDA_TOTAL]
                read_at = row[Device.CUDA_READ_AT_UNIX] / 1e9
                is_recent = -1 < now.unix - read_at < CUDA_MEMORY_FRESH_FOR
                if is_recent and 0 <= free <= total and 0 < total < 2**50:
                    yield Claim(uuid, CudaMemory(free, total, read_at), self._pid, self.page.uid)

    def _state(self, gpus: Gpus, now: Moment) -> RankState:
        page = self.page
        contents = page.contents
        header, identity = contents.header, contents.text.identity
        groups = progress.groups(contents)
        uuid, blocked_since = self._gpu(gpus), header[Header.BLOCKED_SINCE]
        return RankState(
            rank=identity.rank,
            life=page.life,
            node=self._node or identity.host,
            pod=self._owner.pod[:253],
            pid=self._pid,
            gpu=gpus.index_of.get(uuid),
            gpu_uuid=uuid,
            phase=progress.phase(contents),
            steps=header[Header.STEPS],
            batches=header[Header.BATCHES],
            idle_seconds=self._idle_seconds(groups, now),
            blocked_seconds=now.age_of(blocked_since) if blocked_since > 0 else 0.0,
            heartbeat_seconds=now.age_of(header[Header.HEARTBEAT_AT]),
            ended_seconds=None if page.ended_at is None else now.monotonic - page.ended_at,
            error=identity.exception,
            stack=progress.stack(contents),
            groups=groups,
            joined=identity.joined,
            signals=read_signals(contents.slots),
        )

    def _idle_seconds(self, groups: tuple[GroupState, ...], now: Moment) -> float:
        progress_at = self.page.contents.header[Header.PROGRESS_AT]
        # Collectives on steps that are not timed leave no time behind, only new numbers.
        if progress_at == self._progress_at and groups != self._groups:
            self._moved_at = now.monotonic
        self._groups, self._progress_at = groups, progress_at
        return min(now.age_of(progress_at), now.monotonic - self._moved_at)

    def _gpu(self, gpus: Gpus) -> str:
        """The GPU that the probe names, or else the only one that lists the process."""
        text = self.page.contents.text
        named = text.identity.gpu_uuid or next(iter(text.catalogue.devices), "")
        listed = gpus.of_pid.get(self._pid, ()) if self.page.ended_at is None else ()
        if named in gpus.index_of:
            self._gpu_uuid = named
        elif len(listed) == 1:  # On MIG, CUDA names the instance and NVML the board.
            self._gpu_uuid = listed[0]
        return self._gpu_uuid or named

    def _memory(self, gpus: Gpus) -> tuple[TorchMemory, ...]:
        """An ended process holds nothing, but its peak still stands."""
        held = progress.known if self.page.ended_at is None else lambda _: None
        by_uuid = {
            uuid: TorchMemory(
                uuid,
                gpus.index_of.get(uuid),
                held(row[Device.ALLOCATED]),
                held(row[Device.RESERVED]),
                progress.known(row[Device.PEAK_ALLOCATED]),
            )
            for uuid, row in self.page.contents.device_rows()
        }
        return tuple(by_uuid.values())
