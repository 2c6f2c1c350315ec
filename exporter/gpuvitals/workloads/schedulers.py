"""Tells whether a scheduler runs this node, from signs that need no privilege."""

import os
import time
from typing import NamedTuple

from gpuvitals.util.files import listing
from gpuvitals.util.procfs import process_stat

KUBERNETES = "Kubernetes"

# Finding nothing allows a CUDA context, so that answer must be fresh.
_SECONDS_BETWEEN_SEARCHES = 10.0
_SECONDS_BETWEEN_SEARCHES_ONCE_FOUND = 300.0


class _Signs(NamedTuple):
    daemons: tuple[str, ...]
    variable: str  # The scheduler sets it for what it starts, which may be this exporter.
    paths: tuple[str, ...] = ()  # They tell before the daemon has started, and under hidepid.


_SCHEDULERS = {
    "Slurm": _Signs(
        ("slurmd", "slurmstepd"),
        "SLURM_JOB_ID",
        (
            "/etc/slurm/slurm.conf",
            "/etc/slurm-llnl/slurm.conf",
            "/run/slurm/conf",
            "/var/spool/slurmd",
        ),
    ),
    KUBERNETES: _Signs(
        ("kubelet", "kubelite", "k3s-agent", "k3s-server"), "KUBERNETES_SERVICE_HOST"
    ),
    "PBS": _Signs(("pbs_mom",), "PBS_JOBID", ("/var/spool/pbs/mom_priv",)),
    "LSF": _Signs(("sbatchd",), "LSB_JOBID"),
    "Grid Engine": _Signs(("sge_execd",), "SGE_JOB_SPOOL_DIR"),
    "HTCondor": _Signs(("condor_startd",), "_CONDOR_JOB_AD"),
    "Flux": _Signs(("flux-broker",), "FLUX_JOB_ID"),
    "Nomad": _Signs(("nomad",), "NOMAD_ALLOC_ID"),
}


class SchedulerDetector:
    """A scheduler that was found once is remembered, since its daemon may only be restarting."""

    def __init__(self, procfs: str) -> None:
        self._root = procfs
        self._found: set[str] = set()
        self._search_at = 0.0

    def names(self) -> list[str]:
        if time.monotonic() >= self._search_at:
            running = self._process_names()
            self._found.update(
                name
                for name, signs in _SCHEDULERS.items()
                if running.intersection(signs.daemons)
                or os.environ.get(signs.variable)
                or any(map(os.path.lexists, signs.paths))
            )
            self._search_at = time.monotonic() + (
                _SECONDS_BETWEEN_SEARCHES_ONCE_FOUND if self._found else _SECONDS_BETWEEN_SEARCHES
            )
        return sorted(self._found)

    def _process_names(self) -> set[str]:
        stats = (process_stat(int(n), self._root) for n in listing(self._root) if n.isdecimal())
        # Flux ends its daemon's name with a rank, as in flux-broker-3.
        return {stat.name.rstrip("-0123456789") for stat in stats if stat}
