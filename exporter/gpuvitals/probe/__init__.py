"""The probe: runs inside a PyTorch process and writes what it sees to a page.

It needs only the standard library of Python 3.9 and imports nothing else of gpuvitals, because
the job's environment has none of it.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False  # Importing `typing` would slow down every Python that a job starts.
if TYPE_CHECKING:
    from collections.abc import Mapping

BOOTSTRAP_DIR = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")


def watch() -> None:
    """Starts the probe in this process, now or when it imports torch. Never raises."""
    if os.environ.get("GPUVITALS_DISABLE", "") in ("", "0"):
        from .startup import attach_once

        attach_once()


def probed_environment(
    environ: Mapping[str, str],
    *,
    page_dir: str | None = None,
    rendezvous: str | None = None,
    launch_method: str | None = None,
    hang_after: float | None = None,
    run_id: str | None = None,
) -> dict[str, str]:
    """A copy of `environ` under which every Python process that imports torch is probed."""
    options = {
        "GPUVITALS_PAGE_DIR": page_dir and os.path.abspath(page_dir),
        "GPUVITALS_RENDEZVOUS": rendezvous,
        "GPUVITALS_LAUNCH_METHOD": launch_method,
        "GPUVITALS_JOB_HANG_AFTER": hang_after and f"{round(hang_after * 1000)}ms",
        "GPUVITALS_RUN_ID": run_id,
    }
    paths = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    paths = [BOOTSTRAP_DIR, *(path for path in paths if path != BOOTSTRAP_DIR)]
    chosen = {name: str(value) for name, value in options.items() if value}
    return {**environ, **chosen, "PYTHONPATH": os.pathsep.join(paths)}
