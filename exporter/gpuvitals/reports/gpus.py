"""What a job's GPUs on this node went through: their energy, peak memory and faults."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import Job
from gpuvitals.json_api.report_records import GpuFaultJson, UsedGpuJson

MAX_FAULTS = 16
_XID_LAG_SECONDS = 10.0  # The XID that killed a job can be read a little after its end.


class GpuUse:
    def __init__(self, earlier: Sequence[UsedGpuJson] = ()) -> None:
        self.gpus = {gpu.uuid: gpu for gpu in earlier}

    def note(self, job: Job, devices: Sequence[Device], now: float, was_running: bool) -> bool:
        """Returns whether a fault was added. `was_running` is as of the sample before."""
        hosts = {
            uuid: rank.state.node
            for rank in job.ranks
            for uuid in (rank.state.gpu_uuid, *(memory.uuid for memory in rank.memory))
            if uuid
        }
        has_news = False
        for device in devices:
            if device.uuid not in hosts:
                continue
            gpu = self.gpus.get(device.uuid) or UsedGpuJson(
                hosts[device.uuid], device.uuid, device.index, device.name
            )
            if job.ended_at is None or was_running:
                gpu = _with_peak(_with_energy(gpu, device), device, job)
            else:  # What the GPU uses from here on is another job's.
                gpu = replace(gpu, energy_counter_joules=None)
            known = {fault.code for fault in gpu.faults}
            found = _faults(device, job, now, job.ended_at is None or was_running)
            faults = [*gpu.faults, *(f for f in found if f.code not in known)][:MAX_FAULTS]
            has_news |= len(faults) > len(gpu.faults)
            self.gpus[device.uuid] = replace(gpu, faults=faults)
        return has_news


def _with_energy(gpu: UsedGpuJson, device: Device) -> UsedGpuJson:
    counter, before = device.readings.get("energy_joules"), gpu.energy_counter_joules
    if counter is None:
        return gpu
    if before is not None and counter >= before:  # A reload of the driver resets the counter.
        gpu = replace(gpu, energy_joules=round((gpu.energy_joules or 0) + counter - before, 3))
    return replace(gpu, energy_counter_joules=counter)


def _with_peak(gpu: UsedGpuJson, device: Device, job: Job) -> UsedGpuJson:
    pids = {rank.state.pid for rank in job.ranks}
    held = sum(p.memory_bytes or 0 for p in device.processes or () if p.pid in pids)
    return replace(gpu, peak_memory_bytes=max(held, gpu.peak_memory_bytes or 0) or None)


def _faults(device: Device, job: Job, now: float, running: bool) -> Iterator[GpuFaultJson]:
    start = min(rank.started_at for rank in job.ranks)
    for xid in device.xids:
        if start <= xid.last_seen_at <= (job.ended_at or now) + _XID_LAG_SECONDS:
            from gpuvitals.devices.health.xid_catalogue import describe  # It is seldom needed.

            at = round(xid.last_seen_at * 1e3)
            yield GpuFaultJson(at, f"XID {xid.code}", describe(xid.code, xid.severity).meaning)
    if running and device.health:
        for reason in device.health.reasons:
            if "xid" not in reason.code:
                yield GpuFaultJson(round(now * 1e3), reason.code, reason.detail)
