"""Matches the many names that schedulers have for a device with a GPU or a MIG instance.

A number in a name is NVML's index only in a job-mapping file. Everywhere else it is the minor
number of /dev/nvidiaN, and on real machines the two differ.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuvitals.devices.model import Device, MigInstance

_SHARE = re.compile(r"(.+)(?:::|/vgpu)([0-9]+)")  # NVIDIA's device plugin, and GKE's.
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/([0-9]+)/[0-9]+")
# DRA names a MIG instance by its profile, that profile's id and its start: gpu-0-mig-3g40gb-9-4.
# Earlier releases give the id, the start and the size: gpu-0-mig-9-4-4.
_DRA_MIG = re.compile(r"(gpu-[0-9]+)-mig-([0-9]+g[0-9]+gb.*?)-[0-9]+-[0-9]+")
_EARLIER_DRA_MIG = re.compile(r"(gpu-[0-9]+)-mig-([0-9]+)-[0-9]+-([0-9]+)")
_PROFILE = re.compile(r"([0-9]+g)\.([0-9]+)gb(.*)")
# The ids and sizes of each kind of profile: on a board of seven slices, and then on one of four.
_EARLIER_NAMES = {
    "7g": ("0/8",),
    "4g": ("5/4", "0/4"),
    "3g": ("9/4",),
    "2g": ("14/2", "5/2"),
    "2g+me": ("6/2",),
    "1g+me": ("20/1", "21/1"),
}
_SMALLER_1G, _LARGER_1G = ("19/1", "14/1"), ("15/2",)


class Target(NamedTuple):
    uuid: str
    gpu_instance: int | None = None
    replica: str = ""


def contested(device_ids: Iterable[str]) -> set[str]:
    """DRA's MIG names that differ only in their placement, so that a profile fits several."""
    by_profile: dict[tuple[str, str], set[str]] = {}
    for device_id in device_ids:
        if claimed := _claimed_profile(device_id):
            by_profile.setdefault(claimed, set()).add(device_id)
    return {one for names in by_profile.values() if len(names) > 1 for one in names}


def _claimed_profile(device_id: str) -> tuple[str, str] | None:
    """Returns the board and the profile in the name of a MIG claim."""
    if claimed := _DRA_MIG.fullmatch(device_id):
        return claimed[1], claimed[2]
    claimed = _EARLIER_DRA_MIG.fullmatch(device_id)
    return (claimed[1], f"{claimed[2]}/{claimed[3]}") if claimed else None


def _profile_names(instance: MigInstance, board: Device) -> tuple[str, ...]:
    """Returns each way in which `_claimed_profile` can spell this instance's profile."""
    name = instance.profile.replace(".", "").replace("+", "-").lower()
    if not (parts := _PROFILE.fullmatch(instance.profile)):
        return (name,)
    if (kind := parts[1] + parts[3]) != "1g":
        return name, *_EARLIER_NAMES.get(kind, ())
    # There are two 1g profiles, which only their memory tells apart.
    others = (_PROFILE.fullmatch(each.profile) for each in board.instances)
    sizes = [int(each[2]) for each in others if each and each[1] + each[3] == "1g"]
    return (
        name,
        *(_SMALLER_1G if int(parts[2]) == min(sizes) else ()),
        *(_LARGER_1G if int(parts[2]) == max(sizes) else ()),
    )


class DeviceIds:
    """`indexes` gives, by UUID, the index under which a job-mapping file knows each GPU."""

    def __init__(self, devices: Iterable[Device], indexes: Mapping[str, int]) -> None:
        self._named: dict[str, Target] = {}
        self._indexed: dict[str, Target] = {}
        self._by_profile: dict[tuple[str, str], list[Target]] = {}
        for device in devices:
            if device.uuid:
                self._add(device, indexes[device.uuid])

    def _add(self, device: Device, index: int) -> None:
        board = Target(device.uuid)
        self._indexed[str(index)] = self._named[device.uuid] = board
        if device.minor is not None:
            self._named[f"nvidia{device.minor}"] = self._named[f"gpu-{device.minor}"] = board
        for instance in device.instances:
            number = instance.gpu_instance
            target = self._indexed[f"{index}.{number}"] = Target(device.uuid, number)
            names = [*instance.uuids, f"{device.uuid}/{number}"]
            if device.minor is not None:
                names += (f"nvidia{device.minor}/gi{number}", f"nvidia{device.minor}.{number}")
                for profile in _profile_names(instance, device):
                    self._by_profile.setdefault((f"gpu-{device.minor}", profile), []).append(target)
            self._named.update(dict.fromkeys(names, target))

    def from_kubelet(self, device_id: str) -> Target | None:
        if share := _SHARE.fullmatch(device_id):
            target = self._whole(share[1])
            return target._replace(replica=share[2]) if target else None
        return self._whole(device_id)

    def from_job_mapping(self, file_name: str) -> Target | None:
        return self._indexed.get(file_name) or self._named.get(file_name)

    def _whole(self, device_id: str) -> Target | None:
        if old := _OLD_MIG.fullmatch(device_id):
            return self._named.get(f"{old[1]}/{old[2]}")
        if claimed := _claimed_profile(device_id):
            # The name gives a placement, which NVML tells only to a privileged caller.
            candidates = self._by_profile.get(claimed, [])
            return candidates[0] if len(candidates) == 1 else None
        return self._named.get(device_id)
