"""Runs torch's own `cudagraphify` and tree manager on the CPU. Only the device is simulated.

As on a GPU, a replay writes into the memory that the recording returned, and a freed pool's memory turns to garbage.
"""

import collections
import contextlib
import functools
import sys
import threading
import weakref
from types import SimpleNamespace

import torch
from torch._inductor import compile_fx
from torch._inductor import cudagraph_trees as trees

OVERWRITTEN = "overwritten by a subsequent run"  # for `on_stock` marks
counts = collections.Counter()
_here = threading.local()
_memory = []  # never really freed, so that a dangling output reads garbage and does not crash


def nothing(*args, **kwargs):
    return contextlib.nullcontext()


class Pool(list):
    def __del__(self):
        for buffer in self:
            buffer.fill_(float("nan"))


class Graph:
    def __init__(self, *args, **kwargs):
        self.steps = []

    def replay(self):
        counts["replay"] += 1
        for step in self.steps:
            step()


class Stream(contextlib.nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


_pools = weakref.WeakValueDictionary()
_default_stream = Stream()


def current_stream(*args):
    return getattr(_here, "stream", _default_stream)


def use_stream(stream):
    _here.stream = stream


@contextlib.contextmanager
def capture(graph, *, pool, **options):
    graph.pool = _pools.setdefault(pool, Pool())
    _here.capturing = graph
    try:
        yield
    finally:
        _here.capturing = None


def is_capturing():
    return getattr(_here, "capturing", None) is not None


def storage_at(metadata):
    return torch._C._construct_storage_from_data_pointer(metadata["data_ptr"], torch.device("cpu"), metadata["nbytes"])


def tensor_on(metadata, storage):
    view = metadata["storage_offset"], metadata["size"], metadata["stride"]
    return torch.empty(0, dtype=metadata["dtype"]).set_(storage, *view)


def borrow(tensor):
    """The same memory, in a storage that does not own it."""
    storage = storage_at({"data_ptr": tensor.untyped_storage().data_ptr(), "nbytes": tensor.untyped_storage().nbytes()})
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_ONLY_IN_CUDA_BUILDS = {
    "_set_storage_access_error_msg": nothing,
    "_set_storage_data_ptr_access_error_msg": nothing,
    "_tensors_data_ptrs_at_indices_equal": lambda tensors, addresses, places: all(
        tensors[place].data_ptr() == addresses[place] for place in places
    ),
}


@functools.cache
def install():
    def synchronize(*args):
        counts["synchronize"] += 1

    def create_pool():
        counts["pool"] += 1
        return 0, counts["pool"]

    vars(torch.accelerator).update(synchronize=synchronize, current_stream=current_stream, device_index=nothing)
    for name in ("_use_cuda_memory_pool_manager", "_update_current_stream_external_object", "preserve_rng_state"):
        setattr(trees, name, nothing)
    trees.check_memory_pool = nothing
    compile_fx.dynamo_utils.preserve_rng_state = nothing
    if backend := sys.modules.get("torch._inductor.graph_tree_backend"):  # from torch 2.16
        contexts = [f"{step}_{part}_context" for step in ("warmup", "capture") for part in ("setup", "execution")]
        backend._graph_interface = SimpleNamespace(
            create_graph=Graph,
            create_stream=Stream,
            create_pool=create_pool,
            capture=capture,
            **dict.fromkeys(contexts, nothing),
        )
        others = "get_checkpoint_state", "set_checkpoint_pool_state", "raw_delete", "free_and_remove_deleter"
        others += ("has_standard_deleter",)
        backend._allocator_interface = SimpleNamespace(
            create_storage=storage_at,
            construct_tensor_from_storage_and_metadata=tensor_on,
            **dict.fromkeys(others, nothing),
        )
        vars(backend).update(_registered_device_type="cpu", _initialized=True)
        backend.is_graph_tree_backend_available = lambda: True
    else:
        vars(torch.cuda).update(synchronize=synchronize, current_stream=current_stream, Stream=Stream, CUDAGraph=Graph)
        vars(torch.cuda).update(graph=capture, graph_pool_handle=create_pool, device=nothing, stream=nothing)
        trees.clear_cublas_manager = trees.disable_conv_cache_emptying = nothing
        torch.Tensor.is_cuda = True
        torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata = tensor_on
        for name in ("getCheckpointState", "setCheckpointPoolState", "cudaCachingAllocator_raw_delete"):
            setattr(torch._C, f"_cuda_{name}", nothing)
        torch._C._free_And_Remove_DeleterFn = torch._C._has_Standard_Deleter = nothing
    for name, stand_in in _ONLY_IN_CUDA_BUILDS.items():
        vars(torch._C).setdefault(name, stand_in)


def graphed(function=lambda x: x + 1, kind="inference"):
    """As torch.compile(function, mode="reduce-overhead"). Call the result with a number or a tensor."""
    inner = part_of_a_step(function, kind)

    def call(value):
        torch._dynamo.mutation_guard.GenerationTracker.generation += 1  # as each compiled call does
        return inner(value)

    return call


def part_of_a_step(function=lambda x: x + 1, kind="inference"):
    """As one of the graphs of a function with graph breaks."""

    def compiled_code(inputs):
        x = inputs.pop()
        if not is_capturing():
            counts["without a graph"] += 1
            return [function(x)]
        return record(function, x)

    return cudagraphify(compiled_code, kind)


def negate(inputs):
    """Compiled code for `cudagraphify`. It negates its first input."""
    x = inputs[0]
    inputs.clear()
    return record(torch.neg, x) if is_capturing() else [-x]


def record(function, x):
    counts["record"] += 1
    source = borrow(x)
    _memory.append(buffer := function(x).clone())
    _here.capturing.pool.append(buffer)
    _here.capturing.steps.append(lambda: buffer.copy_(function(source)))
    _memory.append(x.untyped_storage() if x.untyped_storage().resizable() else None)
    return [borrow(buffer)]


def cudagraphify(compiled_code, kind, static=(), mutated=()):
    install()
    facts = {"is_backward": kind == "backward", "is_inference": kind == "inference", "mutated_input_idxs": mutated}
    graph = compile_fx.cudagraphify(compiled_code, static, device_index=0, stack_traces=[None], **facts)
    return lambda value, *more: graph([value if torch.is_tensor(value) else torch.full((2,), float(value)), *more])[0]
