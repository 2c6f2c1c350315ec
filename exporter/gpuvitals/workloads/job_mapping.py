"""Reads the folder in which a scheduler's prolog lists the jobs of each GPU, one to a line."""

import os
import re

from gpuvitals.util.files import read_file
from gpuvitals.util.text import printable
from gpuvitals.workloads.background import source_error
from gpuvitals.workloads.kubelet import Grant
from gpuvitals.workloads.model import Owner, SourceError

_DEVICE_FILE = re.compile(r"(?:nvidia)?[0-9]+(?:\.[0-9]+)?|(?:GPU|MIG)-[0-9a-fA-F-]+")
_MAX_FILE = 16_384
_MAX_GRANTS = 4096


def list_grants(folder: str) -> list[Grant]:
    grants: list[Grant] = []
    try:
        for name in filter(_DEVICE_FILE.fullmatch, sorted(os.listdir(folder))):
            grants += (Grant(Owner(slurm_job_id=job), name) for job in _jobs(folder, name))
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
