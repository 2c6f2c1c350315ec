"""One-process jobs that spend known times on each activity, or that mark their own loop."""

import io
import pickle
import threading
import time
import types

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import DataLoader

import gpuvitals
from gpuvitals.probe import session, step_parts, watch
from gpuvitals.probe.formats.layout import Header
from tests.support.scenario_runner import join_group, main, own_page, probe_state, scenario, until

PAUSE = 0.2


class Loop:
    def __init__(self):
        watch()
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.spans = {}

    def step(self, forward=None):
        (forward or self.model)(torch.rand(3, 2)).sum().backward()
        self.optimizer.step()

    def measure(self, name, action):
        """Notes the seconds that each activity has gained meanwhile, and how long it took."""
        total, names = (
            probe_state().process.activities.total,
            ("compile", "evaluation", "checkpoint"),
        )
        began, before = time.monotonic(), [total(each) for each in names]
        action()
        gained = {each: (total(each) - was) / 1e9 for each, was in zip(names, before, strict=True)}
        self.spans[name] = {"wall": time.monotonic() - began, **gained}


class SlowToSave:
    def __reduce__(self):
        time.sleep(PAUSE)
        return int, ()


def slow_backend(graph, _):
    time.sleep(PAUSE)
    return graph


@scenario
def pauses():
    loop = Loop()
    model, compiled = loop.model, torch.compile(torch.relu, backend=slow_backend, dynamic=False)

    def evaluate(enter=model.eval, inside=lambda: time.sleep(PAUSE), leave=model.train):
        enter()
        inside()
        leave()

    def restore_as_lightning_does():
        for module in model.modules():
            module.training = True

    def save(target="model.pt"):
        torch.save(SlowToSave(), target)

    def save_on_a_thread():
        thread = threading.Thread(target=save)
        thread.start()
        thread.join()

    def step_with_a_frozen_layer():
        evaluate(model[1].eval, loop.step)

    def marked(name):
        with gpuvitals.phase(name):
            time.sleep(PAUSE)

    teacher = nn.Linear(2, 2).requires_grad_(False)
    loop.measure("evaluation before the first step", evaluate)
    loop.step()
    step_with_a_frozen_layer()
    for name, action in {
        "eval": evaluate,
        "train(False)": lambda: evaluate(lambda: model.train(False)),
        "restored by hand": lambda: evaluate(leave=restore_as_lightning_does),
        "marked evaluation": lambda: marked("evaluation"),
        "teacher": lambda: evaluate(teacher.eval),
        "frozen layer": step_with_a_frozen_layer,
        "torch.save": save,
        "distributed checkpoint": lambda: checkpoint.save({"x": SlowToSave()}, checkpoint_id="dcp"),
        "marked checkpoint": lambda: marked("checkpoint"),
        "checkpoint in an evaluation": lambda: evaluate(inside=save),
        "saved to memory": lambda: save(io.BytesIO()),
        "saved on a thread": save_on_a_thread,
        "compilation": lambda: compiled(torch.ones(1)),
        "compiled call": lambda: compiled(torch.ones(1)),
        "recompilation": lambda: compiled(torch.ones(2)),
        "after a reset": lambda: (torch.compiler.reset(), compiled(torch.ones(2))),
    }.items():
        loop.measure(name, action)
    return loop.spans


@scenario
def in_a_full_graph():
    loop = Loop()
    loop.step()

    @torch.compile(backend="eager", fullgraph=True)
    def predict(batch):
        loop.model.eval()
        result = loop.model(batch)
        loop.model.train()
        return result

    return list(predict(torch.rand(3, 2)).shape)


@scenario
def inference_that_is_compiled_later():
    """The model's graph break makes its calls run outside any graph, through the probe's hook."""

    class Model(nn.Module):
        def forward(self, batch):
            batch = batch.sin()
            torch.compiler.disable(lambda: dist.all_reduce(torch.ones(1)))()
            return batch.cos()

    def backend(graph, _):
        operators.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    watch()
    join_group()
    model, operators = Model(), []
    for _ in range(4):
        model(torch.ones(1))
    steps = own_page().header["steps"]
    torch.compile(lambda batch: model(batch), backend=backend)(torch.ones(1))
    return steps, operators


@scenario
def inference_whose_class_is_pickled():
    """cloudpickle and dill send a script's own class by value, with the closures of its methods."""

    class Model(nn.Module):
        def forward(self, batch):
            dist.all_reduce(batch)

    watch()
    join_group()
    Model()(torch.ones(1))
    hook = vars(Model)["__call__"]
    cells = pickle.loads(pickle.dumps([cell.cell_contents for cell in hook.__closure__]))
    copy = types.FunctionType(hook.__code__, {}, closure=tuple(map(types.CellType, cells)))
    return copy(nn.Identity(), 7)


@scenario
def marks_on_an_older_torch():
    del torch.compiler.is_dynamo_compiling  # It came with torch 2.3.
    with gpuvitals.phase("checkpoint"):
        gpuvitals.step()
    return "ran"


def parts_of(with_closure):
    step_parts._MARK_EVERY = 0
    loop, took = Loop(), dict.fromkeys(("forward", "backward", "optimizer", "loader"), 0.0)

    def spend(part, seconds):
        began = time.monotonic()
        time.sleep(seconds)
        took[part] += time.monotonic() - began

    def closure():
        spend("forward", 0.02)
        loss = loop.model(torch.rand(3, 2)).sum()
        loss.register_hook(lambda _: spend("backward", 0.06))
        loss.backward()
        spend("optimizer", 0.04)

    loop.step()
    for _ in range(8):
        with gpuvitals.phase("dataloader"):
            spend("loader", 0.03)
        loop.optimizer.step(closure if with_closure else closure())
    return took


@scenario
def parts():
    return parts_of(with_closure=False)


@scenario
def parts_in_a_closure():
    return parts_of(with_closure=True)


@scenario
def parts_of_unmarked_steps():
    """Only the second step is marked. A later one holds a checkpoint, and idling ends the job."""
    step_parts._MARK_EVERY = 10**12
    loop = Loop()
    loop.step()
    for number in range(5):
        if number == 2:
            torch.save(SlowToSave(), "model.pt")
        time.sleep(0.05)
        loop.step()
    time.sleep(PAUSE)


@scenario
def parts_that_change_between_heartbeats():
    """The first step spends its time in the forward pass, and the second in the optimizer."""
    step_parts._MARK_EVERY, session.HEARTBEAT_SECONDS = 0, 60
    loop = Loop()
    loop.step()
    for before, after in ((PAUSE, 0), (0, PAUSE)):
        time.sleep(before)
        loop.model(torch.rand(3, 2)).sum().backward()
        time.sleep(after)
        loop.optimizer.step()


@scenario
def parts_with_a_pass_inside_a_pass():
    """Autograd reaches the slow hook before it starts the inner pass."""
    loop = Loop()
    for _ in range(3):
        batch = torch.rand(3, 2, requires_grad=True)
        loss = recompute(loop.model, batch, use_reentrant=True).sum()
        loss.register_hook(lambda _: time.sleep(PAUSE))
        loss.backward()
        loop.optimizer.step()


def parts_after_a_failure_of(part):
    loop, process = Loop(), probe_state().process
    for _ in range(3):
        loop.step()
    until(lambda: own_page().signals["backward"] > 0)
    process.parts.fail(part, RuntimeError("a bug"))
    loop.step()


@scenario
def parts_without_step_parts():
    parts_after_a_failure_of("step_parts")


@scenario
def parts_without_collectives():
    parts_after_a_failure_of("collectives")


@scenario
def parts_without_totals():
    parts_after_a_failure_of("totals")


@scenario
def moving_again_after_a_stall():
    """The last full beat has seen the stall, and no other is due."""
    session._FULL_BEAT_EVERY, session._BEAT = 10**12, 10**12
    loop = Loop()
    join_group()
    dist.all_reduce(torch.ones(1))
    loop.step()
    until(lambda: own_page().signals["training"] > 0, loop.step)
    words = probe_state().session.page.words
    words[Header.BLOCKED_SINCE] = time.monotonic_ns() - 4 * 10**9
    deadline = time.monotonic() + 5
    while words[Header.BLOCKED_SINCE] and time.monotonic() < deadline:
        loop.step()
    return words[Header.BLOCKED_SINCE]


@scenario
def batches():
    loop = Loop()
    texts = [{"input_ids": torch.zeros(5), "text": "a secret"}] * 10
    for _ in DataLoader(texts, 4):
        loop.step()
    with torch.no_grad():
        list(DataLoader(texts, 4))


@scenario
def batches_with_the_sequence_first():
    loop = Loop()
    for _ in DataLoader([torch.zeros(5)] * 8, 4, collate_fn=lambda rows: torch.stack(rows, 1)):
        loop.step()


@scenario
def batches_made_by_the_dataset():
    loop = Loop()
    for _ in DataLoader([torch.zeros(4, 5)] * 2, batch_size=None):
        loop.step()


@scenario
def marked_steps():
    loop = Loop()
    for _ in DataLoader(range(10), 2):
        loop.step()
        gpuvitals.step(tokens=100, samples=7)
    for _ in range(3):
        loop.step()


@scenario
def marked_loop_without_torchs_parts():
    watch()
    for _ in range(5):
        with gpuvitals.phase("dataloader"):
            time.sleep(0.01)
        gpuvitals.step()
    return own_page().header["phase"]


@scenario
def wrong_marks():
    watch()
    for _ in range(2):
        with gpuvitals.phase("validation"):
            gpuvitals.step(tokens=torch.tensor(3), samples=float("nan"))


@scenario
def backward_passes_alone():
    watch()
    weight = torch.ones(1, requires_grad=True)
    for _ in range(7):
        (2 * weight).backward()
    return own_page().header["phase"]


@scenario
def trial_pass_before_the_optimizer():
    watch()
    (2 * torch.ones(1, requires_grad=True)).backward()
    loop = Loop()
    for _ in range(3):
        loop.step()


if __name__ == "__main__":
    main()
