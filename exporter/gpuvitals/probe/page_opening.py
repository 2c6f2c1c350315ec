"""Opens this process's page, and finds out which rank of which job the process is."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from . import workload
from .formats import layout
from .page import PageWriter
from .parts import UnavailableError

TIMEOUT_SECONDS = 2.0


def open_page(first_identity: dict[str, Any]) -> PageWriter:
    """On another thread, so that a folder on a dead file server delays the job only briefly."""
    folder = layout.page_folder()
    outcome: list[PageWriter | Exception] = []

    def create() -> None:
        try:
            outcome.append(PageWriter(folder, first_identity, time.monotonic_ns()))
        except Exception as error:
            outcome.append(error)

    creator = threading.Thread(target=create, name="gpuvitals-page", daemon=True)
    creator.start()
    creator.join(TIMEOUT_SECONDS)
    result = outcome[0] if outcome else TimeoutError("it does not answer")
    if isinstance(result, Exception):
        raise unavailable(result)
    return result


def unavailable(error: Exception) -> UnavailableError:
    folder, reason = layout.page_folder(), getattr(error, "strerror", None) or error
    return UnavailableError(f"cannot write in {folder} (see GPUVITALS_PAGE_DIR): {reason}")


def identity(torch: Any, rank: int, world_size: int) -> dict[str, Any]:
    return {
        "rank": rank,
        "world_size": world_size,
        "local_rank": number("LOCAL_RANK", number("SLURM_LOCALID", 0)),
        "restart_count": number("TORCHELASTIC_RESTART_COUNT", 0),
        "gpu_uuid": None,
        "run_id": os.environ.get("GPUVITALS_RUN_ID", "")[:64] or None,
        "hang_after": os.environ.get("GPUVITALS_JOB_HANG_AFTER", "")[:32] or None,
        "workload": workload.from_environment(os.environ),
        "torch": str(torch.__version__)[:64],
    }


def place_in_group(torch: Any) -> tuple[int, int] | None:
    distributed = torch.distributed
    group = distributed.group.WORLD if distributed.is_available() else None
    return None if group is None else (group.rank(), group.size())


def place(torch: Any) -> tuple[int, int]:
    rank, world_size = number("RANK", -1), number("WORLD_SIZE", 1)
    return place_in_group(torch) or ((rank, world_size) if 0 <= rank < world_size else (0, 1))


def number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else default
