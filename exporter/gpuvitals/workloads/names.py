"""Turns the ids in a cgroup path into the names that people know."""

import json
import os
import pwd
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpuvitals.util.files import listing
from gpuvitals.util.text import printable
from gpuvitals.workloads.model import Owner
from gpuvitals.workloads.procfs import Procfs

_MAX_MOUNTS = 262_144
_MAX_ENVIRONMENT = 262_144
_MAX_ENGINE_FILE = 4 << 20
_MAX_ANCESTORS = 32
_DOCKER_CONFIG = "root/var/lib/docker/containers/{}/config.v2.json"
_PODMAN_LIST = "root/var/lib/containers/storage/overlay-containers/containers.json"
_STEP_TITLE = re.compile(rb"slurmstepd: \[([0-9]{1,10})[.\]]")
_JOB_VARIABLE = re.compile(rb"(?:^|\0)SLURM_JOB_ID=([0-9]{1,10})\0")


def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return ""


def pod_owner(pod_logs: str, uid: str, procfs: Procfs, pid: int) -> Owner | None:
    for folder, pod in _logged_pods(pod_logs):
        if pod.pod_uid == uid:
            return replace(pod, container=_container_in_pod(listing(folder), uid, procfs, pid))
    return None


def pod_uids(pod_logs: str) -> dict[tuple[str, str], str]:
    """Maps namespace and name to a UID, which is empty while a replaced pod's logs remain."""
    uids: dict[tuple[str, str], str] = {}
    for _, pod in _logged_pods(pod_logs):
        key = pod.namespace, pod.pod
        uids[key] = "" if key in uids else pod.pod_uid
    return uids


def _logged_pods(pod_logs: str) -> Iterator[tuple[str, Owner]]:
    """The kubelet keeps a folder `NAMESPACE_POD_UID/CONTAINER` for each container's logs."""
    for name in listing(pod_logs):
        if len(parts := printable(name).split("_")) == 3:
            yield os.path.join(pod_logs, name), Owner(parts[0], parts[1], pod_uid=parts[2])


def _container_in_pod(containers: list[str], uid: str, procfs: Procfs, pid: int) -> str:
    if len(containers) > 1:
        # The kubelet mounts each container's termination log from a folder with its name.
        mounts = procfs.read(pid, "mountinfo", _MAX_MOUNTS)
        containers = [
            name for name in containers if os.fsencode(f"/{uid}/containers/{name}/") in mounts
        ]
    return printable(containers[0]) if len(containers) == 1 else ""


def container_name(procfs: Procfs, container_id: str) -> str:
    """Reads the name from Docker's or Podman's records, through the root of the host's pid 1."""
    name = None
    docker = _engine_file(procfs, _DOCKER_CONFIG.format(container_id))
    if isinstance(docker, dict):
        name = docker.get("Name")
    elif isinstance(podman := _engine_file(procfs, _PODMAN_LIST), list):
        for record in podman:
            if isinstance(record, dict) and record.get("id") == container_id:
                names = record.get("names")
                name = names[0] if isinstance(names, list) and names else None
    return printable(name.lstrip("/")) if isinstance(name, str) else ""


def _engine_file(procfs: Procfs, path: str) -> Any:
    try:
        return json.loads(procfs.read(1, path, _MAX_ENGINE_FILE))
    except (ValueError, RecursionError):
        return None


def slurm_job_id(procfs: Procfs, pid: int) -> str:
    """The id from the title of the step's daemon, which only root can set, else the process's."""
    ancestor = pid
    for _ in range(_MAX_ANCESTORS):
        if (stat := procfs.stat(ancestor)) is None:
            break
        is_daemon = stat.name == "slurmstepd" and procfs.uid(ancestor) == 0
        if is_daemon and (title := _STEP_TITLE.match(procfs.read(ancestor, "cmdline"))):
            return title[1].decode()
        ancestor = stat.parent
    variable = _JOB_VARIABLE.search(procfs.read(pid, "environ", _MAX_ENVIRONMENT))
    return variable[1].decode() if variable else ""
