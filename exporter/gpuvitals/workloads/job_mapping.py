"""Reads the folder in which a scheduler's prolog lists the jobs of each GPU, one to a line.

deploy/slurm/prolog.sh also describes each job, in a file `job-ID` of `key=value` lines.
"""

import functools
import os
import re

from gpuvitals.util.files import read_file
from gpuvitals.util.text import printable
from gpuvitals.workloads.background import source_error
from gpuvitals.workloads.kubelet import Grant
from gpuvitals.workloads.model import Owner, SourceError, Workload

_DEVICE_FILE = re.compile(r"(?:nvidia)?[0-9]+(?:\.[0-9]+)?|(?:GPU|MIG)-[0-9a-fA-F-]+")
_JOB_ID = re.compile(r"[0-9]{1,10}")
_DESCRIPTION_VERSION = "1"
_MAX_FILE = 16_384
_MAX_GRANTS = 4096


def list_grants(folder: str) -> list[Grant]:
    grants: list[Grant] = []
    owner = functools.cache(functools.partial(_owner, folder))
    try:
        for name in filter(_DEVICE_FILE.fullmatch, sorted(os.listdir(folder))):
            grants += (Grant(owner(job), name) for job in _jobs(folder, name))
            if len(grants) > _MAX_GRANTS:
                raise SourceError("too_large", f"{folder} lists over {_MAX_GRANTS} jobs")
    except OSError as error:
        raise source_error(error) from error
    return grants


def _jobs(folder: str, name: str) -> list[str]:
    path = os.path.join(folder, name)
    try:
        data = read_file(path, _MAX_FILE + 1)
    except PermissionError:
        raise
    except OSError:  # An epilog has just removed it, or it is a link or a folder.
        return []
    if len(data) > _MAX_FILE:
        raise SourceError("too_large", f"{path} is over {_MAX_FILE} bytes")
    lines = (line.strip() for line in data.decode("utf-8-sig", "replace").splitlines())
    return list(dict.fromkeys(printable(line) for line in lines if line))


def _owner(folder: str, job: str) -> Owner:
    said = _description(folder, job) if _JOB_ID.fullmatch(job) else {}
    if said.get("version") != _DESCRIPTION_VERSION:
        return Owner(slurm_job_id=job)
    name, account, user = (said.get(key, "") for key in ("name", "account", "user"))
    account = "" if account == "(null)" else account  # This is how squeue prints none.
    workload = Workload("slurm", said.get("id", ""), name, account, user)
    return Owner(slurm_job_id=job, user=user, workload=workload)


def _description(folder: str, job: str) -> dict[str, str]:
    """The first line with a key holds, because a job's name can have line breaks in it."""
    try:
        data = read_file(os.path.join(folder, f"job-{job}"), _MAX_FILE)
    except OSError:  # The job then has only its id.
        return {}
    pairs = (line.partition("=") for line in data.decode("utf-8-sig", "replace").splitlines())
    return {key.strip(): printable(value.strip()) for key, _, value in reversed(list(pairs))}
