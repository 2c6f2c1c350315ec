"""Reading another thread's stack, telling what it does, and when it is sampled."""

import gc
import itertools
import queue
import random
import sys
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest

from gpuvitals.probe import stacks
from gpuvitals.probe.formats.profile import MAX_FRAMES, Activity
from gpuvitals.probe.parts import UnavailableError
from gpuvitals.probe.profiling import schedule
from gpuvitals.probe.profiling.sites import Sites
from gpuvitals.probe.work import WorkWatch

TORCH = "/venv/site-packages/torch"


def watch_for_work(thread):
    watch = WorkWatch(SimpleNamespace(training_thread=thread), page=None)
    watch._look_at_the_stack(0, may_hook=False)


@pytest.mark.parametrize("reader", [stacks.positions, stacks.of_thread, watch_for_work])
def test_no_variable_of_a_sampled_thread_outlives_its_function(reader):
    """The GIL may change hands at any bytecode of the sampler. Here it does so at each."""
    outlived, turns, inside = [], queue.SimpleQueue(), queue.SimpleQueue()

    class Tensor:
        pass

    def forward():
        activation = Tensor()
        inside.put(True)
        return weakref.ref(activation), turns.get()

    def train():
        goes_on = True
        while goes_on:
            activation, goes_on = forward()
            outlived.append(activation() is not None)

    def hand_over(frame, event, argument):
        frame.f_trace_opcodes = True
        turns.put(True)
        inside.get()
        return hand_over

    trainer, tracer = threading.Thread(target=train), sys.gettrace()
    trainer.start()
    inside.get()
    sys.settrace(hand_over)
    try:
        reader(trainer.ident)
        stack = stacks.positions(trainer.ident)
    finally:
        sys.settrace(tracer)
        turns.put(False)
        trainer.join()
    assert [code.co_name for code, _, _ in stack[:2]] == ["forward", "train"]
    assert set(outlived) == {False}
    assert stacks.positions(trainer.ident) == []


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("refused", [True, False])
def test_the_collector_is_off_during_the_walk_and_as_it_was_after(monkeypatch, enabled, refused):
    during = []

    def current_frames():
        during.append(gc.isenabled())
        if refused:
            raise PermissionError
        return {}

    monkeypatch.setattr(sys, "_current_frames", current_frames)
    gc.enable() if enabled else gc.disable()
    try:
        if refused:
            with pytest.raises(PermissionError):
                stacks.positions(1)
        else:
            stacks.positions(1)
        assert (during, gc.isenabled()) == ([False], enabled)
    finally:
        gc.enable()


def stack_of(*files):
    """Innermost first. Each function is named after its file."""
    codes = [compile("", file, "exec") for file in files]
    names = [file.rpartition("/")[2].removesuffix(".py") for file in files]
    return [(code.replace(co_name=name), 0, 1) for code, name in zip(codes, names, strict=True)]


def seen(stack, in_loader=False, on_gpu=True):
    activity, frames = Sites(TORCH).of_training_thread(stack, in_loader, on_gpu, False)
    return activity, [function for _, _, function in frames]


@pytest.mark.parametrize(
    ("innermost", "on_gpu", "activity"),
    [
        (f"{TORCH}/cuda/streams.py", True, Activity.WAITING_FOR_GPU),
        (f"{TORCH}/nn/modules/linear.py", True, Activity.WAITING_FOR_GPU),
        (f"{TORCH}/nn/modules/linear.py", False, Activity.WORKING),
        (f"{TORCH}/serialization.py", True, Activity.WORKING),
        (f"{TORCH}/distributed/distributed_c10d.py", False, Activity.WAITING_FOR_PEERS),
        (threading.__file__, True, Activity.WORKING),
    ],
)
def test_torchs_and_pythons_frames_say_what_the_jobs_own_is_doing(innermost, on_gpu, activity):
    stack = stack_of(stacks.__file__, innermost, "/job/train.py")
    assert seen(stack, on_gpu=on_gpu) == (activity, ["train"])


def test_deep_in_a_library_the_jobs_own_frames_are_still_kept():
    library = [f"/venv/site-packages/trainer/level{n}.py" for n in range(30)]
    _, names = seen(stack_of(*library, "/job/<listcomp>", "/job/fit.py", "/job/main.py"))
    assert (len(names), names[0], names[-2:]) == (MAX_FRAMES, "level0", ["fit", "main"])


def test_a_function_that_the_compiler_has_split_keeps_its_name():
    stack = stack_of("<string>", "/job/torch_dynamo_resume_in_forward_at_13.py")
    assert seen(stack)[1] == ["forward"]


def test_a_loaders_frames_end_at_its_fetcher_and_waiting_for_workers_is_not_loading():
    loop = (f"{TORCH}/utils/data/dataloader.py", "/job/train.py")
    fetching = stack_of("/job/decode.py", f"{TORCH}/utils/data/_utils/fetch.py", *loop)
    assert seen(fetching, in_loader=True) == (Activity.LOADING, ["decode"])
    assert seen(stack_of(*loop), in_loader=True)[0] is Activity.WAITING_FOR_WORKERS
    assert Sites(TORCH).of_worker(stack_of(*loop)) is None


@pytest.mark.parametrize(
    ("statement", "waits"),
    [
        ("x.item()", True),
        ("total = 1 + x.mean.to(x.device, non_blocking=False)", True),
        ("y = [float(x)]", True),
        ("if x: pass", True),
        ("y = 1 if not x else 2", True),
        (f"{'; '.join(f'x.name{n}' for n in range(300))}; x.cpu()", True),
        ("x.read(4096)", False),
        ("y = x.item; x.read()", False),
        ("str(x.read()).lower", False),
        ("x[0]", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_native_call_that_needs_a_tensors_value_is_a_wait_for_the_gpu(statement, waits):
    found = set()

    class Native:
        """Notes where its caller is, as a sample would during a function written in C."""

        def __getattr__(self, name):
            return self

        def __call__(self, *args, **kwargs):
            stack = stacks.positions(threading.get_ident())[2:]
            for gil_was_free in (True, False):
                activity, _ = Sites(TORCH).of_training_thread(stack, False, True, gil_was_free)
                found.add((gil_was_free, activity is Activity.WAITING_FOR_GPU))
            return self.result

        __float__ = __bool__ = __getitem__ = __call__

    Native.result = 1.0 if "float" in statement else True
    scope = {"x": Native()}
    # Python quickens a function that runs often.
    for source in (statement, f"def step(x):\n {statement}\nfor _ in range(50): step(x)"):
        exec(compile(source, "/job/train.py", "exec"), scope)
    assert found == {(True, waits), (False, False)}


class Clock:
    def __init__(self, monkeypatch):
        self.now, chance = 0.0, random.Random(0)
        monkeypatch.setattr(schedule.random, "Random", lambda: chance)
        monkeypatch.setattr(schedule, "monotonic", lambda: self.now)
        monkeypatch.setattr(schedule, "sleep", self.sleep)

    def sleep(self, seconds):
        self.now += seconds


def shares(sample, batches=2000):
    counts = Counter()
    for batch in itertools.islice(schedule.batches(sample, str), batches):
        counts.update(batch.counts)
    return {site: count / counts.total() for site, count in counts.items()}


@pytest.mark.parametrize("period", [0.05, 1 / schedule.SAMPLES_PER_SECOND, 1, 2])
def test_a_fault_with_any_period_gets_its_true_share_of_the_samples(monkeypatch, period):
    clock = Clock(monkeypatch)
    found = shares(lambda _: "fault" if clock.now % period < period / 5 else "step")
    assert found["fault"] == pytest.approx(0.2, abs=0.02)


def test_native_code_that_holds_the_gil_gets_its_true_share_too(monkeypatch):
    clock = Clock(monkeypatch)

    def wake_when_the_gil_is_free(seconds):
        clock.now += seconds
        clock.now += max(1.5 - clock.now % 3, 0)

    monkeypatch.setattr(schedule, "sleep", wake_when_the_gil_is_free)
    found = shares(lambda gil_was_free: "step" if gil_was_free else "native")
    assert found["native"] == pytest.approx(0.5, abs=0.02)


def test_a_suspension_counts_for_little(monkeypatch):
    clock = Clock(monkeypatch)
    monkeypatch.setattr(schedule, "sleep", lambda _: clock.sleep(86400))
    assert next(schedule.batches(str, str)).samples < 5 * schedule.SAMPLES_PER_SECOND


def test_without_the_gil_nothing_is_sampled(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(UnavailableError, match="without the GIL"):
        next(schedule.batches(pytest.fail, str))
