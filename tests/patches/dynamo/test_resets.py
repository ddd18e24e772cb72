"""`torch.compiler.reset()` beside other threads' calls."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Pause, Task, wait_until
from torch._dynamo import config
from torch_support import TORCH, Backend, miss_together, new_function

X = torch.ones(2)
patched = pytest.mark.skipif(not (2, 9) <= TORCH < (2, 16), reason="`safe-reset` does not apply to this release")


def entries(function):
    return torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)


@patched
@pytest.mark.on_stock("hung or crashed")
def test_a_reset_frees_no_guard_that_a_warm_call_is_checking():
    pause, plain = Pause(), new_function()
    (function := torch.compile(plain, backend="eager"))(X)
    guards = weakref.ref(entries(plain)[0].guard_manager)
    guards().root.add_lambda_guard(lambda _: pause(True), ["pause"], *[None] * (TORCH >= (2, 11)))
    call = Task(function, X)
    with pause:
        torch.compiler.reset(), gc.collect()
        assert guards() is not None and [entry.code for entry in entries(plain)] == [None]
    assert call.result().tolist() == [2, 2]
    call.thread.join()
    torch.compiler.reset(), gc.collect()
    assert guards() is None
    assert entries(plain) == []


@patched
def test_a_reset_while_threads_wait_to_compile():
    function = torch.compile(plain := new_function(), backend="eager", dynamic=False)
    function(X)
    with torch._dynamo.convert_frame.compile_lock:
        calls = miss_together([lambda size=size: function(torch.ones(size)).sum() for size in (3, 4)])
        torch.compiler.reset()
        assert len(entries(plain)) == 1
    assert [call.result() for call in calls] == [6, 8]


@patched
@pytest.mark.slow
@pytest.mark.on_stock("hung or crashed")
def test_resets_among_busy_threads():
    def serve(size):
        while not done:
            assert function(torch.ones(size)).sum() == 2 * size
            served.append(size)

    function, done, served = torch.compile(new_function(), backend="eager", dynamic=False), [], []
    sys.setswitchinterval(1e-4)
    tasks = [Task(serve, size) for size in (2, 3, 4)]
    for _ in range(60):
        wait_until(lambda: served or any(task.done() for task in tasks))
        torch.compiler.reset(), served.clear()
    done.append(True)
    assert [task.result() for task in tasks] == [None] * 3


@patched
def test_limits_run_only_marks_and_learnt_shapes_still_reset():
    def serve():
        backend.graphs.clear()
        for shape in ((2,), (3,), (2, 2)):
            pool.submit(function, torch.ones(shape)).result()
        return [len(graph.graph.find_nodes(op="placeholder")) for graph in backend.graphs]

    config.recompile_limit = config.accumulated_recompile_limit = 2
    backend, pool = Backend(), ThreadPoolExecutor(1)
    function = torch.compile(new_function(), backend=backend)
    for _ in range(3):
        assert serve() == [1, 2]  # static, then with a size, and then the limit
        torch.compiler.reset()


@pytest.mark.harmless
@pytest.mark.skipif(TORCH < (2, 13), reason="isolate_recompiles is newer")
@pytest.mark.parametrize("other_thread", ["idle", "in a compiled call"])
def test_an_isolated_region_that_hit_its_limit_compiles_again_after_a_reset(other_thread):
    pause, pool, backend = Pause(), ThreadPoolExecutor(1), Backend()
    other = pool.submit(torch.compile(new_function(), backend=lambda graph, _: lambda x: graph(pause(x))), X)
    function = torch.compile(new_function(), backend=backend, dynamic=False, isolate_recompiles=True, recompile_limit=1)
    with pause:
        if other_thread == "idle":
            pause.released.set(), other.result()
        for rounds in range(1, 4):
            function(torch.ones(2)), function(torch.ones(3))
            assert len(backend.graphs) == rounds
            torch.compiler.reset()


@patched
@pytest.mark.harmless
def test_a_reset_walks_the_stacks_twice_at_most_and_leaves_the_collector_as_it_was():
    walks, frames = [], sys._current_frames
    sys._current_frames = lambda: (walks.append(None), frames())[1]
    for is_collecting in (True, False):
        kept = [torch.compile(new_function(), backend="eager") for _ in range(4)]
        [ThreadPoolExecutor(1).submit(function, X).result() for function in kept]
        gc.enable() if is_collecting else gc.disable()
        walks.clear(), torch.compiler.reset()
        assert len(walks) <= 2
        assert gc.isenabled() == is_collecting


@pytest.mark.harmless
def test_a_worker_compiles_a_function_again_with_a_new_backend_after_each_reset():
    def compile_and_reset():
        for _ in range(6):
            assert torch.compile(function, backend="aot_eager")(X).tolist() == [2, 2]
            torch.compiler.reset()
            gc.collect()

    function = new_function()
    torch.compile(new_function(), backend="eager")(X)
    Task(compile_and_reset).result()
