"""Adds to each pod what only the API server knows: its job's name, and its labels."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuvitals.util.text import printable
from gpuvitals.workloads import api_server
from gpuvitals.workloads.api_server import Metadata
from gpuvitals.workloads.background import Poller
from gpuvitals.workloads.model import Owner, SourceError, SourceState, Workload

_FRESH_FOR = 300.0  # Labels seldom change, and every node asks.
_KEPT_FOR = 60.0  # A pod that nobody has asked about for this long is forgotten.
_MAX_PODS = 1024
_MAX_TEXT = 253


class _PodId(NamedTuple):
    namespace: str
    name: str
    uid: str  # Empty if unknown.


class _Description(NamedTuple):
    workload: Workload | None = None
    labels: tuple[tuple[str, str], ...] = ()


def workload_of(namespace: str, pod: Metadata) -> Workload | None:
    """Names the outermost object that the user made. The chart's policy has the same rules."""
    controller = next((one for one in pod.owner_references if one.controller), None)
    if name := pod.labels.get("jobset.sigs.k8s.io/jobset-name"):
        kind = "JobSet"
    elif name := pod.labels.get("training.kubeflow.org/job-name"):
        # Only an MPIJob's launcher has a Job between itself and Kubeflow's object.
        kind = controller.kind if controller and controller.kind != "Job" else "MPIJob"
    elif name := pod.labels.get("ray.io/cluster"):
        kind = "RayCluster"
    elif controller and controller.kind == "Job":
        kind, name = "Job", controller.name
    else:
        return None
    named = Workload(printable(kind, _MAX_TEXT), name=printable(name, _MAX_TEXT))
    return named.in_namespace(namespace)


class PodMetadata:
    """Asks in a thread of its own, and only about the pods that it has been asked about.

    What it has learnt stays while the server is away, so that no label comes and goes.
    """

    def __init__(self, allowed_labels: Sequence[str], period: float) -> None:
        self._allowed = sorted(set(allowed_labels))
        self._wanted_at: dict[_PodId, float] = {}
        self._known: dict[_PodId, tuple[float, _Description]] = {}
        self._check_due = 0.0
        self._poller: Poller[None] = Poller("api_server", self._refresh, period)

    def describe(self, owner: Owner) -> Owner:
        if not owner.pod:
            return owner
        pod = _PodId(owner.namespace, owner.pod, owner.pod_uid)
        if pod in self._wanted_at or len(self._wanted_at) < _MAX_PODS:
            self._wanted_at[pod] = time.monotonic()
        _, known = self._known.get(pod, (0.0, _Description()))
        return replace(owner, workload=owner.workload or known.workload, labels=known.labels)

    def state(self) -> SourceState:
        return self._poller.latest()[0]

    def close(self) -> None:
        self._poller.close()

    def _refresh(self) -> list[None]:
        now = time.monotonic()
        for pod, wanted_at in self._wanted_at.copy().items():
            if now - wanted_at > _KEPT_FOR:
                del self._wanted_at[pod]
                self._known.pop(pod, None)
        if not self._wanted_at and now >= self._check_due:
            api_server.get_pod("default", "gpuvitals")  # Even "not found" shows that we may ask.
            self._check_due = now + _FRESH_FOR
        problem = None
        for pod in self._wanted_at.copy():
            if pod not in self._known or now - self._known[pod][0] > _FRESH_FOR:
                try:
                    self._known[pod] = now, self._ask(pod)
                except SourceError as error:
                    problem = error
                    if error.reason == "api_unreachable":  # The other pods would wait in vain.
                        break
        if problem:
            raise problem
        return []

    def _ask(self, pod: _PodId) -> _Description:
        found = api_server.get_pod(pod.namespace, pod.name)
        if found is None or pod.uid not in ("", found.uid):  # It was deleted, or replaced.
            return self._known.get(pod, (0.0, _Description()))[1]
        present = (key for key in self._allowed if key in found.labels)
        labels = tuple((key, printable(found.labels[key], _MAX_TEXT)) for key in present)
        return _Description(workload_of(pod.namespace, found), labels)
