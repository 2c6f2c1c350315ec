"""Asks the kubelet's pod-resources API (v1) which container was given which device."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpuvitals.util.text import printable
from gpuvitals.workloads.model import Claim, Owner, SourceError

_LIST = "/v1.PodResourcesLister/List"
_TIMEOUT = 10.0
_DRA_DRIVER = "gpu.nvidia.com"
# Other nvidia.com resources are network cards. A renamed resource is known by its ids.
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-")
_GPU_IDS = ("GPU-", "MIG-")
_GPU_MARKS = (b"nvidia.com", b"GPU-", b"MIG-")
_MAX_FIELDS = 200_000
_MAX_GRANTS = 4096

# Field numbers of the API's messages.
_REPLY_PODS = 1
_POD_NAME, _POD_NAMESPACE, _POD_CONTAINERS = 1, 2, 3
_CONTAINER_NAME, _CONTAINER_DEVICES, _CONTAINER_CLAIMS = 1, 2, 5
_DEVICES_RESOURCE, _DEVICES_IDS = 1, 2
_CLAIM_NAME, _CLAIM_NAMESPACE, _CLAIM_RESOURCES = 2, 3, 4
_RESOURCE_CDI, _RESOURCE_DRIVER, _RESOURCE_POOL, _RESOURCE_DEVICE = 1, 2, 3, 4
_CDI_NAME = 1

# Protocol buffers' wire types.
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_Message = dict[int, list[bytes]]


class Grant(NamedTuple):
    """A device that a scheduler allocated to an owner, before its id is matched to a GPU."""

    owner: Owner
    device_id: str
    claim: Claim | None = None


def list_grants(path: str) -> list[Grant]:
    from gpuvitals.workloads.grpc import call  # h2 is loaded only on a Kubernetes node.

    if os.path.isdir(path):
        path = os.path.join(path, "kubelet.sock")
    return parse_reply(call(path, _LIST, _TIMEOUT))


def parse_reply(reply: bytes) -> list[Grant]:
    """The GPU grants in a ListPodResourcesResponse. Raises SourceError."""
    grants = list(_Reader().grants(reply))
    if len(grants) > _MAX_GRANTS:
        raise SourceError("too_large", f"the answer lists over {_MAX_GRANTS} GPU devices")
    return grants


class _Reader:
    """Decodes the few text fields that matter, within one budget for the whole reply."""

    def __init__(self) -> None:
        self._fields_left = _MAX_FIELDS

    def grants(self, reply: bytes) -> Iterator[Grant]:
        for encoded in self._decode(reply)[_REPLY_PODS]:
            if not any(mark in encoded for mark in _GPU_MARKS):
                continue
            pod = self._decode(encoded)
            namespace, name = _text(pod, _POD_NAMESPACE), _text(pod, _POD_NAME)
            if not name:
                raise SourceError("malformed", "the answer has a pod with no name")
            for container in self._children(pod, _POD_CONTAINERS):
                owner = Owner(namespace, name, _text(container, _CONTAINER_NAME))
                yield from self._plugin_grants(owner, container)
                yield from self._claim_grants(owner, container)

    def _plugin_grants(self, owner: Owner, container: _Message) -> Iterator[Grant]:
        for devices in self._children(container, _CONTAINER_DEVICES):
            is_gpu = _text(devices, _DEVICES_RESOURCE).startswith(_GPU_RESOURCES)
            for device_id in map(printable, devices[_DEVICES_IDS]):
                if is_gpu or device_id.startswith(_GPU_IDS):
                    yield Grant(owner, device_id)

    def _claim_grants(self, owner: Owner, container: _Message) -> Iterator[Grant]:
        for claim in self._children(container, _CONTAINER_CLAIMS):
            name, namespace = _text(claim, _CLAIM_NAME), _text(claim, _CLAIM_NAMESPACE)
            for resource in self._children(claim, _CLAIM_RESOURCES):
                driver = _text(resource, _RESOURCE_DRIVER)
                pool, device = _text(resource, _RESOURCE_POOL), _text(resource, _RESOURCE_DEVICE)
                cdi = [_text(one, _CDI_NAME) for one in self._children(resource, _RESOURCE_CDI)]
                # Kubelets before 1.31 give the CDI names alone.
                if driver != _DRA_DRIVER and not any(_DRA_DRIVER in one for one in cdi):
                    continue
                ids = (one.partition("=")[2] for one in cdi)
                device_id = next((one for one in ids if one.startswith(_GPU_IDS)), device)
                yield Grant(owner, device_id, Claim(name, namespace, driver, pool, device))

    def _children(self, message: _Message, number: int) -> Iterator[_Message]:
        return map(self._decode, message[number])

    def _decode(self, data: bytes) -> _Message:
        message: _Message = defaultdict(list)
        position = 0
        while position < len(data):
            self._fields_left -= 1
            if self._fields_left < 0:
                raise SourceError("too_large", f"the answer has over {_MAX_FIELDS} fields")
            tag, position = _varint(data, position)
            number, wire_type = divmod(tag, 8)
            if wire_type == _BYTES:
                size, position = _varint(data, position)
                message[number].append(data[position : position + size])
                position += size
            elif wire_type == _VARINT:
                _, position = _varint(data, position)
            elif wire_type in _FIXED_SIZES:
                position += _FIXED_SIZES[wire_type]
            else:
                raise SourceError("malformed", f"the answer has a field of type {wire_type}")
        if position > len(data):
            raise SourceError("malformed", "the answer ends inside a field")
        return message


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise SourceError("malformed", "the answer has a number with no end")


def _text(message: _Message, number: int) -> str:
    return printable(message[number][-1]) if message[number] else ""
