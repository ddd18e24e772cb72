"""Each span of versions.py against the installed release. The probes run on stock, in a new interpreter."""

import contextvars
import ctypes
import gc
import re
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import triton
from support import Pause, Task, call, fork, on_thread, result_once_gone
from torch._dynamo import config
from torch_support import TORCH, Backend, new_function, tuned

from autopatch.core import versions
from autopatch.lifecycle import allocator_conf

pytestmark = pytest.mark.harmless
SPANS = {name: span for name, span in vars(versions).items() if isinstance(span, versions.Span)}
del SPANS["RESET_FREES_BACKENDS"], SPANS["AMD_COMPILES_RACE"]  # no probe can force these


def settings_per_process():
    config.repro_level = 77
    return contextvars.Context().run(lambda: config.repro_level) == 77


def settings_per_context():
    return not settings_per_process()


def beside_a_compile(read):
    pause = Pause()
    compiling = Task(torch.compile(new_function(), backend=Backend(pause)), torch.ones(1))
    with pause:
        value = read()
    compiling.result()
    return value


def shared_compile_metrics():
    return beside_a_compile(lambda: torch._dynamo.utils.get_metrics_context().in_progress())


def shared_frame_count():
    swap = getattr(torch._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is None:
        return False
    swap(5)
    seen = on_thread(swap, -1)
    swap(-1)
    return seen == 5


def shared_tracing_flags():
    class Model(torch.nn.Module):
        def forward(self, x):
            return pause(x)

    pause = Pause()
    exporting = Task(lambda: torch.export.export(Model(), (torch.ones(1),), strict=False))
    with pause:
        seen = torch.compiler.is_compiling(), torch.compiler.is_exporting(), torch.fx._symbolic_trace.is_fx_tracing()
    exporting.result()
    return any(seen)


def reset_frees_what_is_in_use():
    def reset_during_a_lookup():
        pause, plain = Pause(), new_function()
        (function := torch.compile(plain, backend="eager"))(torch.ones(1))
        entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
        guards = weakref.ref(entries(plain.__code__)[0].guard_manager)
        guards().root.add_lambda_guard(lambda _: pause(True), ["pause"], *[None] * (TORCH >= (2, 11)))
        Task(function, torch.ones(1))
        pause.__enter__()  # for good, since that call would crash
        torch.compiler.reset(), gc.collect()
        return guards() is None

    return fork(reset_during_a_lookup)()


def device_guard_dies_with_thread():
    """c10 has one guard for each device type. Using a freed one may crash, so look where a thread's is kept."""

    def guard_and_its_virtual_table():
        torch._C._ensureCUDADeviceGuardSet()
        return guards[1], ctypes.c_void_p.from_address(guards[1]).value

    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet") or not torch.backends.cuda.is_built():
        return False
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guard, table = result_once_gone(Task(guard_and_its_virtual_table))
    return ctypes.c_void_p.from_address(guard).value != table


def cuda_graphs_on_one_thread():
    from torch._inductor import cudagraph_trees

    return Task(cudagraph_trees.get_container, 0).exception() is not None


def stash_drops_a_reference():
    held = [threading.Event()] * 5  # so that a wrong release frees nothing
    before = sys.getrefcount(held[0])
    result_once_gone(Task(lambda: torch._C._stash_obj_in_tls("probe", held[0])))
    dropped = before - sys.getrefcount(held[0])
    for _ in range(dropped):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held[0]))
    return dropped > 0


def allocator_per_context():
    return isinstance(triton.runtime._allocation._allocator, contextvars.ContextVar)


def times_a_lone_config():
    kernel = tuned(prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:1]})
    kernel.run(None, 1)
    return bool(kernel.timed)


def probe_all():
    """Each in a fork, since a probe leaves stock's fault behind."""
    print({name: fork(globals()[name.lower()])() for name in SPANS})


@pytest.fixture(scope="module")
def found():
    return eval(call(probe_all, AUTOPATCH=0).stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", SPANS)
def test_a_span_holds_exactly_where_the_release_behaves_so(name, found):
    if name == "DEVICE_GUARD_DIES_WITH_THREAD" and not torch.backends.cuda.is_built():
        pytest.skip("only CUDA builds have that guard")
    assert SPANS[name].holds() == found[name]


def test_the_allocator_keys_are_those_of_the_installed_release():
    known = allocator_conf.allocator_keys(torch.__version__)
    if known is None or not torch.backends.cuda.is_built():
        pytest.skip("needs a tested CUDA build")
    libraries = b"".join(path.read_bytes() for path in (Path(torch.__file__).parent / "lib").glob("libc10*.so"))
    words = {word.decode() for word in re.findall(rb"\w+", libraries)}
    every_key = {key for keys in allocator_conf.ALLOCATOR_KEYS.values() for key in keys.split()}
    assert {key for key in every_key if key in words} == known
