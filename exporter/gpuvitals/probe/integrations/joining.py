"""The wait for the other ranks, from `import torch` to the end of `init_process_group`."""

from __future__ import annotations

import inspect
import os
import sys
from time import monotonic_ns
from typing import Any
from urllib.parse import parse_qsl

from ..formats.layout import Header
from ..patching import Function
from ..rendezvous.target import meeting_place
from .base import Integration

_NAME = "init_process_group"
# These modules have taken the function by its name, before it could be wrapped.
_IMPORTERS = ("torch.distributed", "torch.distributed.device_mesh")


class JoiningIntegration(Integration):
    part = "joining"
    _was_joined = "no"

    def install(self, module: Any) -> None:
        if not module.distributed.is_available():
            return
        home = module.distributed.distributed_c10d
        original = getattr(home, _NAME)
        self.recorder.wrap(home, _NAME, self._reporting)
        for importer in filter(None, map(sys.modules.get, _IMPORTERS)):
            if getattr(importer, _NAME, None) is original:
                setattr(importer, _NAME, getattr(home, _NAME))
        if not module.distributed.is_initialized():
            self.recorder.arrival.torch_imported()

    def _reporting(self, original: Function) -> Function:
        guarded = self.recorder.guarded

        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            if not guarded(self.part, self._entered, original, args, kwargs):
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                guarded(self.part, self._left)

        return init_process_group

    def _entered(self, original: Function, args: Any, kwargs: Any) -> bool:
        """Returns False if the call has no other rank to wait for."""
        try:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
        except TypeError:  # torch will raise the same.
            return False
        url = given.get("init_method")
        url = url if isinstance(url, str) else None
        rank, world_size = (_number(name, given, url) for name in ("rank", "world_size"))
        # The fake backend only pretends to have peers.
        is_real = given.get("backend") != "fake" and 0 <= rank < world_size and world_size > 1
        if not is_real or self.recorder.torch.distributed.is_initialized():
            return False
        target = meeting_place(url, given.get("store"), os.environ)
        if session := self.recorder.session:
            self._was_joined = session.page.identity["joined"]
            session.joining(rank, world_size, target)
        elif not self.recorder.is_silent:
            self.recorder.arrival.joining(rank, world_size, target)
        return True

    def _left(self) -> None:
        recorder = self.recorder
        has_joined = recorder.torch.distributed.is_initialized()
        if session := recorder.active() if has_joined else recorder.session:
            session.page.words[Header.PROGRESS_AT] = monotonic_ns()
            session.page.update_identity(joined="yes" if has_joined else self._was_joined)
        else:
            recorder.arrival.failed_to_join()


def _number(name: str, given: dict[str, Any], url: str | None) -> int:
    """Looks where torch does: in the argument, the URL and then the environment."""
    value = given.get(name)
    if type(value) is int and value >= 0:
        return value
    text = dict(parse_qsl((url or "").partition("?")[2])).get(name) or os.environ.get(name.upper())
    return int(text) if text and text.strip().isdecimal() else -1
