"""The child that calls CUDA. Listing GPUs needs no context; reading free memory does."""

import time
import uuid
from typing import Any

from cuda.bindings import driver

from gpuvitals.devices.channel import MAIN_SLOT, CurrentCallSlot, ParentChannel
from gpuvitals.util.text import printable

_NO_DEVICE = "CUDA_ERROR_NO_DEVICE"
_DEFAULT_COMPUTE_MODE = 0


class _CudaError(Exception):
    """A CUDA call failed. The arguments are a reason code and a sentence."""


class _Cuda:
    def __init__(self, call_slot: CurrentCallSlot) -> None:
        self._call_slot = call_slot
        self._started = False
        self._contexts: dict[int, Any] = {}

    def list_gpus(self) -> list[dict[str, Any]]:
        try:
            self._start()
        except _CudaError as error:
            if _NO_DEVICE in error.args[1]:
                return []
            raise
        (count,) = self._call("cuDeviceGetCount")
        return [gpu for ordinal in range(count) if (gpu := self._describe(ordinal))]

    def read_memory(self, gpu_uuid: str, hold: bool) -> tuple[int, int, float] | None:
        """Returns free bytes, total bytes and the time, or None if a context locks others out."""
        ordinal, device = self._find(gpu_uuid)
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
        try:
            if self._call("cuDeviceGetAttribute", attribute, device)[0] != _DEFAULT_COMPUTE_MODE:
                hold = False
                return None
            if ordinal not in self._contexts:
                (self._contexts[ordinal],) = self._call("cuDevicePrimaryCtxRetain", device)
            self._call("cuCtxSetCurrent", self._contexts[ordinal])
            free, total = self._call("cuMemGetInfo")
        finally:
            if not hold and self._contexts.pop(ordinal, None) is not None:
                self._call("cuDevicePrimaryCtxRelease", device)
        if not 0 <= free <= total or not 0 < total <= 2**44:
            raise _CudaError("out_of_range", "cuMemGetInfo gave an impossible answer")
        return free, total, time.time()

    def _start(self) -> None:
        if not self._started:
            self._call("cuInit", 0)
            self._started = True

    def _find(self, gpu_uuid: str) -> tuple[int, Any]:
        # Ordinals shift when a GPU goes, and a context on the wrong GPU could harm a job.
        self._start()
        for ordinal in range(self._call("cuDeviceGetCount")[0]):
            try:
                (device,) = self._call("cuDeviceGet", ordinal)
                if self._uuid(device) == gpu_uuid:
                    return ordinal, device
            except _CudaError:
                continue
        raise _CudaError("lost", "CUDA no longer lists this GPU")

    def _describe(self, ordinal: int) -> dict[str, Any] | None:
        try:
            (device,) = self._call("cuDeviceGet", ordinal)
            return {
                "ordinal": ordinal,
                "uuid": self._uuid(device),
                "name": _text(*self._call("cuDeviceGetName", 96, device)),
                "pci_bus_id": _text(*self._call("cuDeviceGetPCIBusId", 32, device)),
            }
        except _CudaError:
            return None  # One broken GPU must not hide the others.

    def _uuid(self, device: object) -> str:
        return f"GPU-{uuid.UUID(bytes=bytes(self._call('cuDeviceGetUuid', device)[0].bytes))}"

    def _call(self, name: str, *args: object) -> list[Any]:
        self._call_slot.enter(name)
        try:
            code, *values = getattr(driver, name)(*args)
        except Exception as error:  # The bindings raise a different class in each release.
            if any(word in f"{type(error).__name__} {error}" for word in ("DynamicLib", "dlopen")):
                raise _CudaError(
                    "library_not_found",
                    "libcuda.so.1 was not found. In a container, NVIDIA_DRIVER_CAPABILITIES must "
                    "include `compute`; or set --cuda.memory=off",
                ) from None
            raise _CudaError("driver_error", printable(f"{name} failed: {error}")) from None
        finally:
            self._call_slot.leave()
        if code != driver.CUresult.CUDA_SUCCESS:
            raise _CudaError("driver_error", f"{name} answered {code.name}")
        return list(values)


def _text(padded: bytes) -> str:
    return printable(padded.partition(b"\0")[0])


def serve(channel: ParentChannel) -> None:
    cuda = _Cuda(channel.call_slot(MAIN_SLOT))
    for request, *args in channel.requests():
        try:
            result = cuda.list_gpus() if request == "list" else cuda.read_memory(*args)
        except _CudaError as error:
            channel.send("answer", None, error.args)
        else:
            channel.send("answer", result, None)
