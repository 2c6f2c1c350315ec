"""Every use of torch's private API. When a new torch moves something, it is mended here.

The probe never imports torch. Call these only after the job has.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
from operator import methodcaller
from typing import Any, Callable

Function = Callable[..., Any]
Attribute = tuple[Any, str]  # An object, and the name of a function on it that we wrap.

_C10D_MODULE = "torch.distributed.distributed_c10d"
_FLIGHT_RECORDER_DUMPS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}


def _torch() -> Any:
    return sys.modules["torch"]


def version() -> tuple[int, ...]:
    return tuple(map(int, str(_torch().__version__).split(".")[:2]))


# Functions that the integrations wrap.


def loader_next() -> Attribute:
    return _torch().utils.data.dataloader._BaseDataLoaderIter, "__next__"


def worker_loop() -> Attribute:
    """A DataLoader's worker process runs this, however it was started."""
    return _torch().utils.data._utils.worker, "_worker_loop"


def broadcast_buffers() -> Attribute:
    """DDP broadcasts its buffers with this, which waits for them in C++."""
    return _torch().distributed, "_broadcast_coalesced"


def start_coalescing() -> Attribute:
    return _torch().distributed.ProcessGroup, "_start_coalescing"


def end_coalescing() -> Attribute:
    return _torch().distributed.ProcessGroup, "_end_coalescing"


def expect_backward() -> Attribute:
    """DDP calls this at the end of a forward pass whose gradients are to be reduced."""
    return _torch().distributed.Reducer, "prepare_for_backward"


def global_forward_pre_hooks() -> dict[int, Any]:
    return _torch().nn.modules.module._global_forward_pre_hooks  # type: ignore[no-any-return]


def prepare_profiler() -> Attribute:
    return _torch().autograd.profiler, "_prepare_profiler"


def compiler_callbacks() -> tuple[Attribute, Attribute]:
    """They run as the outermost compilation starts and ends. A registered callback would do too,
    but `torch.compiler.reset` drops those.
    """
    handler = type(sys.modules[COMPILER_MODULE].callback_handler)
    return (handler, "run_start_callbacks"), (handler, "run_end_callbacks")


# Loaders and modules.


def batch_sampler(iterator: Any) -> Any:
    """None for a loader that does not make the batches itself."""
    fields = vars(iterator)
    return fields.get("_index_sampler") if fields.get("_auto_collation") else None


def module_call_code() -> Any:
    """The code of a frame in which a module is being called, as its `self`."""
    return _torch().nn.Module._wrapped_call_impl.__code__


# The compiler.

COMPILER_MODULE = "torch._dynamo"


def begin_compiler_use(dynamo: Any) -> Attribute:
    """`torch.compile` and everything else that traces with the compiler makes one of these."""
    return dynamo.eval_frame.OptimizeContext, "__init__"


def compiler_was_used(dynamo: Any) -> bool:
    return any(map(callable, list(dynamo.eval_frame.cached_backends.values())))


def compiler_disabler(dynamo: Any) -> Function:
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


def skip_frame(function: Function) -> None:
    """The function is never compiled alone. Its callers may inline it, and its callees compile."""
    sys.modules[COMPILER_MODULE].eval_frame.skip_code(function.__code__)


def unless_fullgraph(hook: Function, mark: Function) -> Function:
    """Makes the optimizer hook drop out of a `fullgraph=True` trace, which it would fail."""
    dynamo = sys.modules[COMPILER_MODULE]
    if mark is dynamo.disable:
        return hook
    is_compiling = _torch().compiler.is_dynamo_compiling

    @dynamo.assume_constant_result  # type: ignore[untyped-decorator]
    def allows_no_break() -> bool:
        tracer = dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return bool(getattr(tracer, "one_graph", False))

    def traceable(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not (is_compiling() and allows_no_break()):
            hook(optimizer, args, kwargs)

    del mark(traceable)._torchdynamo_disable  # It is never compiled alone, but may be inlined.
    return traceable


# The dispatcher.

WAIT_TENSOR = "_c10d_functional::wait_tensor"  # How functional collectives are awaited.


def operator(name: str) -> Any:
    """The operator `namespace::name`, or None if this torch lacks it."""
    namespace, _, bare = name.partition("::")
    found = getattr(getattr(_torch().ops, namespace), bare, None)
    return None if found is None else found.default


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def register_kernel(name: str, kernel: Function) -> Any:
    """Runs `kernel` just above the backend, until `reset` is called on the result."""
    # This is what torch.library.Library calls, without its look at the stack and at source files.
    namespace, _, bare = name.partition("::")
    library = _torch()._C._dispatch_library("IMPL", namespace, "", "gpuvitals", 0)
    library.impl(bare, "BackendSelect", kernel, True)
    return library


def keys_below_our_kernels() -> Any:
    core = _torch()._C
    return core._dispatch_keyset_full_after(core.DispatchKey.BackendSelect)


def define_twin(name: str, kernel: Function) -> tuple[Any, Function]:
    """A private operator with the signature of `name`. It lasts as long as the first result."""
    core, bare = _torch()._C, name.partition("::")[2]
    library = core._dispatch_library("FRAGMENT", "gpuvitals", "", "gpuvitals", 0)
    library.define(f"{bare}({str(operator(name)._schema).partition('(')[2]}", "")
    library.impl(bare, "BackendSelect", kernel, True)
    redispatch = operator(f"gpuvitals::{bare}").redispatch
    keys = core.DispatchKeySet(core.DispatchKey.BackendSelect)
    return library, lambda *args: redispatch(keys, *args)


# Autograd and CUDA.


def backward_pass() -> int | None:
    """The number of the backward pass in which this thread is, if any."""
    number = backward_pass_reader()()
    return None if number < 0 else number


def backward_pass_reader() -> Callable[[], int]:
    """For the hooks of every step, which cannot afford to look it up. It gives -1 for none."""
    return _torch()._C._current_graph_task_id  # type: ignore[no-any-return]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Runs it after the callbacks that are queued so far, on the streams of the pass's caller."""
    _torch().autograd.Variable._execution_engine.queue_callback(callback)


def current_stream_id(ordinal: int) -> int:
    return _torch()._C._cuda_getCurrentStream(ordinal)[0]  # type: ignore[no-any-return]


def timing_event() -> Any:
    """Of the class under `torch.cuda.Event`, whose methods are quicker."""
    return _torch()._C._CudaEventBase(enable_timing=True)


def is_profiling() -> bool:
    return bool(_torch().autograd._profiler_enabled())


# Process groups.


def world() -> Any:
    """torch's tables of process groups, among them `pg_backend_config` and `pg_group_ranks`."""
    return sys.modules[_C10D_MODULE]._world


def process_group_lister() -> Callable[[], list[Any]]:
    """Every step asks for the groups, so this goes around the Python calls of `world`.

    It keeps the module and not its table: we outlive the interpreter, and so would the groups.
    """
    module = sys.modules.get(_C10D_MODULE)
    if module is None or not _torch().distributed.is_available():
        return list
    return lambda: [*module._pg_backend_config]


def default_store() -> Any:
    return _torch().distributed.distributed_c10d._get_default_store()


def backend_for(process_group: Any, device: str) -> Any:
    return process_group._get_backend(_torch().device(device))


# Of a process group or of a backend. Every step asks, so no Python function stands in between.
sequence_number: Callable[[Any], int] = methodcaller("_get_sequence_number_for_group")


def nccl_recorder_key(process_group: Any) -> str:
    backend = backend_for(process_group, "cuda")
    return str(getattr(backend, "wrapped_pg", backend).uid)  # DETAIL debugging wraps it.


def flight_recorder(backend: str, entries: bool = False) -> dict[str, Any]:
    """Each group's status, and on request the entries. On NCCL, those query CUDA events."""
    dump = getattr(_torch()._C._distributed_c10d, _FLIGHT_RECORDER_DUMPS.get(backend, ""), None)
    return pickle.loads(dump(entries, False, not entries)) if dump else {}


def enable_timing(process_group: Any) -> None:
    process_group._enable_collectives_timing()


def duration_of(work: Any) -> int:
    """In nanoseconds. Raises RuntimeError unless it has finished, and torch has timed it."""
    return round(work._get_duration() * 1e6)  # type: ignore[no-any-return]


def work_address(work: Any) -> int:
    """Tells a Work from all others without keeping it, which would keep its tensors alive.

    Each trip from C++ gives it a new Python object. That starts with the address of the C++ one.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
