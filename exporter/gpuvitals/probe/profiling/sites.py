"""Reduces a sampled stack to what the thread was doing, and the few frames that say where."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
from enum import Enum
from types import CodeType

from ..formats.profile import MAX_FRAMES, Activity, Frame, Site, is_library
from ..stacks import Position, frame_at

_PROBE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_OWN_FRAMES_KEPT = 2  # However deep in a library the thread is.
# Their lines are also lines of the function around them.
_EXPRESSIONS = frozenset(("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"))
# torch.compile gives the rest of a function this name after a graph break.
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")

# Files of torch, from its own folder.
_FETCHER = "utils/data/_utils/fetch.py"
_LOADER = "utils/data/dataloader.py"
_COMMUNICATION = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
# These launch kernels, which blocks once the GPU's queue is full, or they wait for the GPU.
_GPU_CALLERS = (
    *("accelerator/", "amp/", "autograd/", "cuda/", "distributed/", "nn/modules/", "nn/parallel/"),
    *("nn/utils/", "optim/", "utils/checkpoint.py", "_functorch/", "_inductor/runtime/"),
    *("_inductor/output_code.py", "_ops.py", "_tensor.py", "_tensor_str.py"),
)
# These are written in C, so they have no frame. On a GPU's tensor, each waits for its value.
_SYNCHRONISING_CALLS = (
    *("item", "tolist", "cpu", "cuda", "to", "copy_", "synchronize", "nonzero", "masked_select"),
    *("equal", "allclose", "float", "int", "bool"),
)
_LONGEST_CALL = 64  # Bytes of bytecode, with its arguments.
_OPERATIONS_WITH_FLAGS = {  # The low bits of their arguments are not part of the name's index.
    "LOAD_GLOBAL": sys.version_info >= (3, 11),
    "LOAD_ATTR": sys.version_info >= (3, 12),
    "LOAD_METHOD": False,
}


class _Origin(Enum):
    OWN = 1
    LIBRARY = 2
    TORCH = 3
    PYTHON = 4  # Or the probe.


class Sites:
    def __init__(self, torch_folder: str) -> None:
        self._torch_folder = torch_folder + os.sep
        self._origin = functools.lru_cache(maxsize=4096)(self._find_origin)

    def of_training_thread(
        self, stack: list[Position], in_loader: bool, on_gpu: bool, gil_was_free: bool
    ) -> Site:
        if in_loader:
            if fetching := self.of_worker(stack):
                return fetching
            if any(self._in_torch(code, _LOADER) for code, _, _ in stack):
                return Activity.WAITING_FOR_WORKERS, self._frames(stack)
            return Activity.LOADING, self._frames(stack)
        # Python's own functions, and our hooks, count as part of whatever called them.
        code, instruction, _ = innermost = next(
            (at for at in stack if self._origin(at[0].co_filename) is not _Origin.PYTHON), stack[0]
        )
        if self._in_torch(code, _COMMUNICATION):
            return Activity.WAITING_FOR_PEERS, self._frames(stack)
        waits = on_gpu and (
            self._in_torch(code, _GPU_CALLERS)
            or (gil_was_free and innermost is stack[0] and _reads_a_tensor(code, instruction))
        )
        return Activity.WAITING_FOR_GPU if waits else Activity.WORKING, self._frames(stack)

    def of_worker(self, stack: list[Position]) -> Site | None:
        """None unless it is making a batch. The frames above that are its parent's, at the fork."""
        for depth, (code, _, _) in enumerate(stack):
            if code.co_name == "fetch" and self._in_torch(code, _FETCHER):
                return Activity.LOADING, self._frames(stack[: depth + 1])
        return None

    def _frames(self, stack: list[Position]) -> tuple[Frame, ...]:
        """Those of the job and its libraries. Failing that, the innermost of any kind."""
        kept: list[Position] = []
        for position in stack:
            code = position[0]
            origin = self._origin(code.co_filename)
            has_room = len(kept) < MAX_FRAMES - _OWN_FRAMES_KEPT
            wanted = origin is _Origin.OWN or (origin is _Origin.LIBRARY and has_room)
            if wanted and code.co_name not in _EXPRESSIONS:
                kept.append(position)
                if len(kept) == MAX_FRAMES:
                    break
        return tuple(_describe(code, line) for code, _, line in kept or stack[:1])

    def _in_torch(self, code: CodeType, files: str | tuple[str, ...]) -> bool:
        file, folder = code.co_filename, self._torch_folder
        return file.startswith(folder) and file.startswith(files, len(folder))

    def _find_origin(self, file: str) -> _Origin:
        if file.startswith(self._torch_folder):
            return _Origin.TORCH
        if file.startswith((_PROBE_FOLDER, "<frozen", "<string>")):
            return _Origin.PYTHON
        if file.startswith(_PYTHON_FOLDER) and "-packages/" not in file:
            return _Origin.PYTHON
        # Code that a compiler has generated is in no file of the job's.
        generated = file.startswith("<eval_with_key>") or "/torchinductor_" in file
        return _Origin.TORCH if generated else _Origin.LIBRARY if is_library(file) else _Origin.OWN


def _describe(code: CodeType, line: int | None) -> Frame:
    file, number, function = frame_at(code, line)
    return file, number, _RESUMED.sub(r"\1", function)


def _reads_a_tensor(code: CodeType, instruction: int) -> bool:
    """Whether the instruction, in which the thread has given up the GIL, needs a tensor's value.

    That is a test of truth, as in `if loss > 10`, or a call such as `loss.item()`. What a call
    calls is among the names that were loaded since the call or the statement before it.
    """
    bytecode = code.co_code
    operation = dis.opname[bytecode[instruction]]
    while operation == "CACHE":
        instruction -= 2
        operation = dis.opname[bytecode[instruction]]
    if "CALL" not in operation:
        return operation == "TO_BOOL" or operation.endswith(("IF_TRUE", "IF_FALSE"))
    for at in range(instruction - 2, max(instruction - _LONGEST_CALL, -1), -2):
        operation = dis.opname[bytecode[at]]
        if operation.startswith(("CALL", "STORE", "POP")):
            break
        if operation in _OPERATIONS_WITH_FLAGS or operation == "LOAD_NAME":
            is_extended = at > 0 and bytecode[at - 2] == dis.EXTENDED_ARG
            index = bytecode[at + 1] + (bytecode[at - 1] << 8 if is_extended else 0)
            index >>= _OPERATIONS_WITH_FLAGS.get(operation, False)
            if code.co_names[index] in _SYNCHRONISING_CALLS:
                return True
    return False
