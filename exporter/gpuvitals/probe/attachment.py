"""The probe's hooks in torch. They are set once, and idle until the process does some work.

A launcher or a loader worker imports torch too, but never gets a session, and so has no page,
no thread and no cost.
"""

from __future__ import annotations

import functools
import os
import sys
from time import monotonic_ns
from typing import Any, Callable

from .collectives import recorder
from .collectives.buckets import Buckets
from .collectives.override import Override
from .collectives.waits import WaitHooks
from .cuda.interlocks import Interlocks
from .exits import ExitWatch
from .hooking import after_import
from .parts import Parts
from .session import Session

Function = Callable[..., Any]


class Attachment:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.parts = Parts()
        self.session: Session | None = None
        self.has_optimizer = False
        self.override = Override(self)
        self.wait_hooks = WaitHooks(self)
        self.buckets = Buckets()
        self.interlocks = Interlocks(self)
        self.at_exit: Callable[[], object] = lambda: None
        self._silent = False
        self._inherited: list[Session] = []
        self._hooks: list[Any] = []
        self._originals: dict[tuple[object, str], Function] = {}
        self._disable_compiler: Function | None = None

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._forked)
        self.parts.call("exit", ExitWatch(self).install)
        self.parts.call("cuda", self.interlocks.install, self.torch)
        self.parts.call("progress", recorder.switch_on, self.torch)
        if "torch._dynamo" not in sys.modules:
            self._hook()
        after_import("torch._dynamo", self._hook_for_compiler)

    def active(self) -> Session | None:
        """The session, which the first step, batch or collective begins."""
        if self.session is None and not self._silent:
            self._silent = True
            self.session = self.parts.call("page", self._begin)
        return self.session

    def uncompiled(self, function: Function) -> Function:
        """Keeps torch.compile from tracing a hook, which would add graph breaks."""
        return self._disable_compiler(function) if self._disable_compiler else function

    def _begin(self) -> Session | None:
        in_loader_worker = self.torch.utils.data.get_worker_info() is not None
        return None if in_loader_worker else Session(self)

    def _forked(self) -> None:
        """The child must not write its parent's page, nor take its parent's rank."""
        if self.session is not None:
            self._silent = self.session.world_size > 1
            self._inherited.append(self.session)  # Destroying its CUDA events here would fail.
            self.session = None
            self.parts.report_to(None)

    def _hook_for_compiler(self, dynamo: Any) -> None:
        # Importing Dynamo takes seconds, so this waits until the job has.
        self._disable_compiler = _compiler_disabler(dynamo)
        self._hook()

    def _hook(self) -> None:
        for part, install in (
            ("steps", self._hook_optimizers),
            ("dataloader", self._hook_loaders),
            ("collectives", self._hook_collectives),
        ):
            self.parts.on(part)
            self.parts.call(part, install)

    def wrap(self, owner: object, name: str, wrapper: Callable[[Function], Function]) -> None:
        """Wraps a function, or replaces our earlier wrapper if it is still the outermost."""
        current = getattr(owner, name)
        ours = self._originals.get((owner, name))
        if ours is not None and getattr(current, "_gpuvitals", None) is not current:
            return
        original = self._originals.setdefault((owner, name), current)
        wrapped: Any = functools.wraps(original)(self.uncompiled(wrapper(original)))
        wrapped._gpuvitals = wrapped
        setattr(owner, name, wrapped)

    def _hook_optimizers(self) -> None:
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if session := self.session or self.active():
                self.parts.call("steps", session.steps.optimizer_started)

        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if session := self.session or self.active():
                self.parts.call("steps", session.steps.optimizer_finished, id(optimizer))

        def noting_creation(original: Function) -> Function:
            def create(*args: Any, **kwargs: Any) -> Any:
                self.has_optimizer = True
                return original(*args, **kwargs)

            return create

        module: Any = sys.modules["torch.optim.optimizer"]
        while self._hooks:
            self._hooks.pop().remove()
        self._hooks.append(module.register_optimizer_step_pre_hook(self.uncompiled(before_step)))
        self._hooks.append(module.register_optimizer_step_post_hook(self.uncompiled(after_step)))
        self.wrap(module.Optimizer, "__init__", noting_creation)

    def _hook_collectives(self) -> None:
        def counting_first(original: Function) -> Function:
            def destroy(*args: Any, **kwargs: Any) -> Any:
                if self.session is not None:
                    self.session.read_groups(monotonic_ns())  # Their counters go with them.
                    self.parts.call("collectives", self.session.collectives.timer.read_and_release)
                return original(*args, **kwargs)

            return destroy

        def noting_reducer(original: Function) -> Function:
            def create(model: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(model, *args, **kwargs)
                if reducer := vars(model).get("reducer"):
                    self.parts.call("collectives", self.buckets.add_reducer, reducer)
                return result

            return create

        distributed = self.torch.distributed
        if not distributed.is_available():
            self.parts.off("collectives", "this torch has no distributed package")
            return
        self.override.install()
        self.wait_hooks.install()
        self.wrap(self.torch.nn.parallel.DistributedDataParallel, "__init__", noting_reducer)
        # One wrapper for good, under both names: pickle insists on finding the same function.
        home, name = distributed.distributed_c10d, "destroy_process_group"
        if (home, name) not in self._originals:
            self.wrap(home, name, counting_first)
            if getattr(distributed, name) is self._originals[home, name]:
                setattr(distributed, name, getattr(home, name))

    def _hook_loaders(self) -> None:
        module = self.torch.utils.data.dataloader
        self.wrap(module._BaseDataLoaderIter, "__next__", functools.partial(self._timed, 1))
        self.wrap(module.DataLoader, "__iter__", functools.partial(self._timed, 0))

    def _timed(self, batches: int, original: Function) -> Function:
        call = self.parts.call

        def wait_for_loader(loader: Any) -> Any:
            session = self.session or self.active()
            if session is None or not call("dataloader", session.steps.loader_entered):
                return original(loader)
            delivered = 0
            began = monotonic_ns()
            try:
                result = original(loader)
                delivered = batches
                return result
            finally:
                call("dataloader", session.steps.loader_left, began, delivered)

        return wait_for_loader


def _compiler_disabler(dynamo: Any) -> Function:
    """Marks a function where torch allows. Its `disable` wraps it, at 10 µs a cold call."""
    try:
        frames = dynamo.eval_frame
        skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
        set_strategy = frames.set_code_exec_strategy
    except AttributeError:
        return dynamo.disable  # type: ignore[no-any-return]

    def mark(function: Any) -> Any:
        set_strategy(function.__code__, skip)  # Neither it nor its callees are compiled,
        function._torchdynamo_disable = True  # and a caller that is does not trace into it.
        function._torchdynamo_disable_msg = None
        return function

    return mark
