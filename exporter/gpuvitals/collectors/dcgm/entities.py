"""The things that dcgm-exporter has series for, boards and MIG instances, with their labels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvitals.collectors.dcgm.environment import Options, Selection
from gpuvitals.collectors.dcgm.fields import Field, Readings
from gpuvitals.devices.model import Device, MigInstance
from gpuvitals.devices.readings.device import MEMORY_READINGS
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import Allocation

Labels = dict[str, str]
_MEMORY_KEYS = {reading.key for reading in MEMORY_READINGS}


class Entity(NamedTuple):
    device: Device
    readings: Readings
    labels: Labels  # The fixed ones, then those of `label` rows.
    attributes: list[Labels]  # Its pod and job. Each set gets a copy of every series.


def entities(
    snapshot: Snapshot, dialect: str, options: Options, label_fields: Sequence[Field]
) -> Iterator[Entity]:
    for device in snapshot.devices:
        allocations = snapshot.ownership.allocations.get(device.uuid, ())
        for instance in _selected(device, options.selection):
            readings = _instance_readings(device, instance) if instance else _board_readings(device)
            labels = _fixed_labels(device, instance, dialect, options)
            for field in label_fields:
                if field.text and (text := field.text(snapshot.driver, device)):
                    labels[field.name] = text
                elif (number := field.number_for(snapshot, device, readings)) is not None:
                    labels[field.name] = f"{number:.0f}" if number % 1 == 0 else f"{number:f}"
            number = instance.gpu_instance if instance else None
            own = [one for one in allocations if one.gpu_instance == number]
            yield Entity(device, readings, labels, _attributes(own, instance, options))


def _selected(device: Device, selection: Selection) -> Sequence[MigInstance | None]:
    """Returns the MIG instances that get series. None stands for the whole board."""
    if not device.uuid:
        return ()
    if selection.flexible:
        return device.instances or (None,)
    board = (None,) if any(device.index in span for span in selection.boards) else ()
    return (*board, *(device.instances if selection.instances else ()))


def _board_readings(device: Device) -> Readings:
    if device.absent.get("vgpu_licensed") == "not_supported":  # DCGM's 0 covers "needs none".
        return {**device.readings, "vgpu_licensed": 0}
    return device.readings


def _instance_readings(device: Device, instance: MigInstance) -> Readings:
    """Gives an instance the board's readings, except for the board's memory and utilisation."""
    shared = {
        key: value
        for key, value in _board_readings(device).items()
        if not (key in _MEMORY_KEYS or (key.endswith("_pct") and key != "fan_speed_pct"))
    }
    return {**shared, **instance.readings}


def _fixed_labels(
    device: Device, instance: MigInstance | None, dialect: str, options: Options
) -> Labels:
    labels = {
        "gpu": str(device.index),
        "uuid" if options.old_names else "UUID": device.uuid,
        "pci_bus_id": device.pci_bus_id,
        "device": f"nvidia{device.index}",  # As in dcgm-exporter, this is not the minor number.
        "modelName": "-".join(device.name.split()) if options.dashes_in_model else device.name,
    }
    if instance:
        labels |= {"GPU_I_PROFILE": instance.profile, "GPU_I_ID": str(instance.gpu_instance)}
    if options.hostname:
        labels["Hostname" if dialect == "classic" else "hostname"] = options.hostname
    return labels


def _attributes(
    allocations: Sequence[Allocation], instance: MigInstance | None, options: Options
) -> list[Labels]:
    pods: list[Labels] = []
    for allocation in allocations:
        if options.pods and allocation.owner.pod:
            labels = _pod_labels(allocation, instance, options)
            if labels not in pods:
                pods.append(labels)
    if not (options.every_sharer or options.claims):
        del pods[1:]  # Copies would multiply the sums that existing dashboards take.
    job_ids = dict.fromkeys(one.owner.slurm_job_id for one in allocations if not one.owner.pod)
    jobs = [{"hpc_job": job_id} for job_id in job_ids]
    return [dict(sorted((pod | job).items())) for pod in pods or [{}] for job in jobs or [{}]]


def _pod_labels(allocation: Allocation, instance: MigInstance | None, options: Options) -> Labels:
    owner, claim = allocation.owner, allocation.claim
    names = ("container", "namespace", "pod")
    if options.old_names:
        names = ("container_name", "pod_namespace", "pod_name")
    labels = dict(zip(names, (owner.container, owner.namespace, owner.pod), strict=True))
    if options.pod_uid and owner.pod_uid:
        labels["pod_uid"] = owner.pod_uid
    if options.every_sharer and allocation.replica:
        labels["vgpu"] = allocation.replica
    if options.claims and claim:
        labels |= {
            "dra_claim_name": claim.name,
            "dra_claim_namespace": claim.namespace,
            "dra_driver_name": claim.driver,
            "dra_pool_name": claim.pool,
            "dra_device_name": claim.device,
        }
        if instance:
            labels["dra_mig_profile"] = instance.profile
        if instance and len(instance.uuids) == 1:
            labels["dra_mig_device_uuid"] = instance.uuids[0]
    return labels
