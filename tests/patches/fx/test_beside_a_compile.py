"""One thread's compile or trace does not break another."""

import inspect
import math
import multiprocessing.pool
import os
import pickle
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.compile import nop
from support import HELPERS, LONG, Pause, Task, call, is_blocked, messages, on_thread, result_once_gone, wait_until
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.comptime import comptime
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode, make_fx
from torch_support import TORCH, Backend, new_function

from autopatch.core import locks

X = torch.ones(1)


def in_symbolic_trace(pause):
    return torch.fx.symbolic_trace(lambda x: pause(x) + 1)


def in_make_fx(pause):
    return make_fx(lambda x: pause(x) + 1)(X)


def in_aot_trace(pause):
    @torch._dynamo.allow_in_graph
    def step(x):
        return (pause(x) if get_proxy_mode() is not None else x) + 1

    return torch.compile(lambda x: step(x), backend="aot_eager")(X)


def in_backend(pause):
    return torch.compile(new_function(), backend=Backend(pause))(X)


def in_lazy_backward_compile(pause):
    backend = aot_autograd(
        fw_compiler=nop, bw_compiler=lambda graph, inputs: (in_make_fx(pause), nop(graph, inputs))[1]
    )
    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1, requires_grad=True)).backward()


def in_export(pause):
    class Model(torch.nn.Module):
        def forward(self, x):
            return pause(x) + 1

    return torch.export.export(Model(), (X,), strict=False)


def flags():
    return torch.compiler.is_compiling(), torch.compiler.is_exporting(), torch.fx._symbolic_trace.is_fx_tracing()


@pytest.mark.parametrize(
    "activity", [in_symbolic_trace, in_make_fx, in_aot_trace, in_backend, in_lazy_backward_compile, in_export]
)
@pytest.mark.on_stock("not installed as a submodule")
def test_warm_calls_and_eager_modules_work_beside(activity):
    linear, backend, pause = torch.nn.Linear(1, 1), Backend(), Pause()
    warm = torch.compile(linear, backend=backend)
    expected = warm(X)
    busy = Task(activity, pause)
    with pause:
        assert on_thread(lambda: (linear(X), flags())) == (expected, (False, False, False))
        waited = not (caller := Task(warm, X).until_blocked()).done()
    busy.result()
    assert caller.result() == expected
    assert not waited
    assert len(backend.graphs) == 1
    assert len(backend.runs) == 2
    assert flags() == (False, False, False)


def compile_beside(exporter, export_paused_at):
    """The compile begins while the export is paused, and is still under way when the export ends."""
    with export_paused_at:
        compiler = Task(in_backend, in_backend_at := Pause()).until_blocked()
    with in_backend_at:
        assert exporter.result().module()(X) == 2
    assert compiler.result() == 2


@pytest.mark.on_stock("")  # the two corrupt each other, with errors that differ between releases
def test_a_compile_leaves_an_export_its_pre_dispatch_modes():
    compile_beside(Task(in_export, pause := Pause()), pause)


@pytest.mark.on_stock("")
def test_a_compile_waits_until_an_export_has_taken_its_modes_off():
    def leave_slowly(mode, *exception):
        if has_traced:
            leaving_at()
        return leave(mode, *exception)

    leave, ProxyTorchDispatchMode.__exit__ = ProxyTorchDispatchMode.__exit__, leave_slowly
    has_traced, leaving_at = [], Pause()
    compile_beside(Task(in_export, lambda x: has_traced.append(True) or x), leaving_at)


@pytest.mark.on_stock("")
def test_an_export_that_waits_for_a_compile_keeps_its_modes_out_of_it():
    backend = Backend(pause := Pause(), then="aot_eager")
    compiler = Task(torch.compile(new_function(), backend=backend), X)
    with pause:
        exporter = Task(in_export, in_export_at := Pause()).until_blocked()
    assert compiler.result() == 2
    with in_export_at:
        pass
    assert exporter.result().module()(X) == 2


@pytest.mark.on_stock("")
def test_two_exports_overlap_and_leave_cudnn_on():
    first = Task(in_export, first_at := Pause())
    with first_at:
        second = Task(in_export, second_at := Pause()).until_blocked()
    assert first.result().module()(X) == 2
    with second_at:
        pass
    assert second.result().module()(X) == 2
    assert torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled


@pytest.mark.harmless
def test_the_working_thread_still_sees_its_own_flags():
    seen = []
    for activity in (in_symbolic_trace, in_export):
        on_thread(activity, lambda x: seen.append(flags()) or x)
    assert seen[0][2]
    assert seen[1][:2] == (True, True)
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager", fullgraph=True)(X) == 2


def scripted(x):
    return x + 1 if torch.compiler.is_compiling() else x


@pytest.mark.harmless
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_the_flag_readers_can_be_pickled_and_scripted():
    assert pickle.loads(pickle.dumps(torch.compiler.is_compiling)) is torch.compiler.is_compiling
    assert torch.jit.script(scripted)(X) == 1


@pytest.mark.parametrize("second", [in_symbolic_trace, in_make_fx])
def test_overlapping_traces_leave_nothing_patched(second):
    stock, pauses = torch.nn.Module.__call__, (Pause(), Pause())
    early = Task(in_make_fx, pauses[0])
    with pauses[0]:
        late = Task(second, pauses[1]).until_blocked()
    assert early.result()(X) == 2
    with pauses[1]:
        pass
    assert late.result()(X) == 2
    assert torch.nn.Module.__call__ == stock


@pytest.mark.on_stock("not installed as a submodule")
def test_a_cold_compile_beside_a_trace():
    stock, pause = torch.nn.Module.__call__, Pause()
    trace = Task(in_symbolic_trace, pause)
    with pause:
        cold = Task(torch.compile(torch.nn.ReLU(), backend="aot_eager"), X).until_blocked()
    assert cold.result() == 1
    assert trace.result()(X) == 2
    assert torch.nn.Module.__call__ == stock


@pytest.mark.on_stock("symbolically trace a dynamo-optimized")
def test_a_trace_that_compiles_against_a_compile_that_traces():
    pause = Pause()
    trace = Task(make_fx(lambda x: torch.cond(pause(x).sum() > 0, torch.sin, torch.cos, (x,))), X)
    with pause:
        other = Task(torch.compile(new_function(), backend="aot_eager"), X).until_blocked()
    assert trace.result()(X) == X.sin()
    assert other.result() == 2


def test_a_helper_that_we_do_not_know_of_waits_once_for_a_compile_and_again_for_the_next(caplog):
    def hand_over_twice():
        for locks.SHORT_WAIT in (0.05, 10_000):
            helper.apply_async(in_make_fx, [lambda x: x]).get(LONG)

    helper, pause = multiprocessing.pool.ThreadPool(1), Pause()
    assert torch.compile(new_function(), backend=Backend(hand_over_twice))(X) == 2
    assert ["AUTOPATCH_DISABLE=fx-turns" in message for message in messages(caplog)] == [True]
    compiling, has_begun = Task(in_backend, pause), threading.Event()
    with pause:
        later = helper.apply_async(lambda: (has_begun.set(), in_make_fx(lambda x: x))[1])
        wait_until(lambda: later.ready() or (has_begun.is_set() and is_blocked(helper._pool[0])))
        assert not later.ready()
    assert compiling.result() == 2
    assert later.get(LONG)(X) == 2


def test_the_helpers_of_a_compile_take_turns_among_themselves():
    def backend_work():
        first = Task(in_make_fx, pause := Pause())
        with pause:
            waited = not (second := Task(in_make_fx, lambda x: x).until_blocked()).done()
        return waited, first.result()(X), second.result()(X)

    torch.compile(new_function(), backend=(backend := Backend(backend_work)))(X)
    assert backend.seen == [(True, 2, 2)]


def test_a_thread_or_pool_worker_belongs_to_a_trace_only_until_it_ends():
    def start_helpers(x):
        helpers.extend([Task(lambda: (pause(), flags())[1]), pool.submit(flags).result()])
        return x

    helpers, pause, other, pool = [], Pause(), Pause(), ThreadPoolExecutor(1)
    in_symbolic_trace(start_helpers)
    later = Task(in_symbolic_trace, other)
    with other:
        with pause:
            pass
        assert helpers[0].result() == (False, False, False)
        assert pool.submit(flags).result() == (False, False, False)
    assert later.result()(X) == 2


@pytest.mark.harmless
@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("use", ["a call", "a call of a parent", "a parameter"])
def test_what_a_helper_does_with_the_traced_model_and_real_tensors_is_traced(helper, use):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))

        def forward(self, x):
            uses = {
                "a call": self.block[0],
                "a call of a parent": self.block,
                "a parameter": lambda y: y * layer.weight,
            }
            return x + hand_over(lambda: uses[use](X))

    hand_over, layer = HELPERS[helper](), (model := Model()).block[0]
    traced = torch.fx.symbolic_trace(model)
    torch.nn.init.constant_(layer.weight, 7)
    assert traced(X) == 8


@torch.fx.wrap
def opaque(x):
    return x + 1


sqrt = math.sqrt


@pytest.mark.parametrize(
    "function", [lambda x: x * math.sqrt(4), lambda x: x * sqrt(4), lambda x: opaque(x)], ids=["math", "name", "wrap"]
)
@pytest.mark.on_stock("")
def test_a_warm_call_does_not_wait_for_a_trace_that_wraps_what_it_guards_on(function):
    warm = torch.compile(function, backend=(backend := Backend()), dynamic=False)
    warm(X)
    for _ in range(3):
        trace = Task(in_symbolic_trace, pause := Pause())
        with pause:
            assert [on_thread(warm, X) for _ in range(20)] == [2] * 20
        trace.result()
    assert len(backend.graphs) == 1
    assert len(backend.runs) == 61
    assert len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)) == 2
    trace = Task(in_symbolic_trace, pause := Pause())
    with pause:
        cold = Task(warm, torch.ones(3)).until_blocked()  # the duplicate entry keeps its other guards
        assert not cold.done()
    assert cold.result().tolist() == [2] * 3
    assert len(backend.graphs) == 2


@pytest.mark.on_stock("not installed as a submodule")
def test_asking_for_a_flag_during_anothers_trace_keeps_no_tensor_alive():
    trace, tensor = Task(in_symbolic_trace, pause := Pause()), torch.ones(1)
    reference = weakref.ref(tensor)
    with pause:
        flags(), torch.nn.ReLU()(tensor)
    trace.result()
    del tensor
    assert reference() is None


@pytest.mark.harmless
def test_dynamos_lock_is_its_own():
    assert type(torch._dynamo.convert_frame.compile_lock) is type(threading.RLock())


def test_a_traceback_of_a_compile_names_only_files_that_exist():
    torch.compile(new_function(), backend=(backend := Backend(traceback.extract_stack)))(X)
    ours = {frame.filename for frame in backend.seen[0] if "/autopatch/" in frame.filename}
    assert ours and all(map(os.path.exists, ours))


def test_threads_that_first_call_a_graph_together_generate_its_code_in_turn():
    def watch(body):
        entered.append(None)
        return pause(body)

    entered, pause, graph = [], Pause(), in_symbolic_trace(lambda x: x).graph
    graph.on_generate_code(lambda _: watch)
    lazy = torch.fx._lazy_graph_module._LazyGraphModule({}, graph)
    calls = [Task(lazy, X)]
    with pause:
        calls.append(Task(lazy, X).until_blocked())
        assert len(entered) == 1
    assert [call.result() for call in calls] == [2, 2]


@pytest.mark.skipif(not (2, 12) <= TORCH <= (2, 14), reason="upstream is right here")
@pytest.mark.on_stock("found no compiled frames")
def test_warm_fullgraph_calls_do_not_spoil_each_others_frame_count():
    def call_stopping_at(source, occurrence):
        lines, first = inspect.getsourcelines(torch._dynamo.eval_frame._TorchDynamoContext.__call__)
        stop, pause = [number for number, line in enumerate(lines, first) if source in line][occurrence], Pause()

        def trace(frame, event, _):
            if frame.f_code.co_name == "compile_wrapper":
                return pause(trace) if (event, frame.f_lineno) == ("line", stop) else trace

        task = Task(lambda: (sys.settrace(trace), function(X))[1])
        wait_until(lambda: pause.reached.is_set() or task.done())
        return lambda: (pause.released.set(), task.result())[1]

    function = torch.compile(new_function(), backend="eager", fullgraph=True)
    function(X)
    finish_first = call_stopping_at("set_fullgraph_compiled_frame_count(-1)", 1)
    finish_second = call_stopping_at("set_fullgraph_compiled_frame_count(-1)", 0)
    assert finish_first() == 2
    finish_third = call_stopping_at("is_fx_symbolic_tracing()", 0)
    assert finish_second() == 2
    assert finish_third() == 2
    if TORCH > (2, 12):  # the check itself still works
        with pytest.raises(RuntimeError, match="found no compiled frames"), torch._dynamo.config.patch(disable=True):
            torch.compile(new_function(), backend="eager", fullgraph=True)(X)


@pytest.mark.parametrize("fails", [False, True])
def test_a_compile_keeps_the_dtype_that_another_thread_set_meanwhile(fails):
    pause = Pause()
    torch.set_default_dtype(torch.bfloat16)
    compiling = Task(torch.compile(new_function(), backend=Backend(lambda: 1 / pause(not fails))), X)
    with pause:
        torch.set_default_dtype(torch.float32)
    assert (compiling.exception(LONG) is not None) == fails
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("times", [1, 3])
def test_a_graph_that_was_traced_under_a_passing_dtype_is_not_kept(times):
    def set_dtype(dtype):
        if len(backend.graphs) < times:
            loader.apply(torch.set_default_dtype, [dtype])

    def scale(x):
        comptime(lambda _: SET_DTYPE[0](torch.bfloat16))
        factor = torch.tensor(1.001, dtype=torch.get_default_dtype())
        comptime(lambda _: SET_DTYPE[0](torch.float32))
        return x * factor

    SET_DTYPE.append(set_dtype)
    backend, loader = Backend(), multiprocessing.pool.ThreadPool(1)
    function = torch.compile(scale, backend=backend)
    function(X)
    assert function(X) == 1.001 * X
    assert len(backend.graphs) == times + 1


SET_DTYPE = []


@pytest.mark.harmless
def test_setting_the_dtype_that_is_in_force_costs_no_compile():
    pool = multiprocessing.pool.ThreadPool(1)
    backend = Backend(lambda: pool.apply(torch.set_default_dtype, [torch.float32]))
    assert torch.compile(new_function(), backend=backend)(X) == 2
    assert len(backend.graphs) == 1


def test_a_compile_is_tried_again_if_the_dtype_changes_just_as_it_ends():
    def restore_then_race(dtype):
        restore(dtype)
        if backend.graphs and not raced:
            raced.append(pool.apply(restore, [torch.float64]))

    backend, raced, restore, pool = Backend(), [], torch.set_default_dtype, multiprocessing.pool.ThreadPool(1)
    torch.set_default_dtype = restore_then_race
    assert torch.compile(new_function(), backend=backend)(X) == 2
    assert len(backend.graphs) == 2
    assert torch.get_default_dtype() == torch.float64


@pytest.mark.harmless
def test_a_compile_still_undoes_its_own_changes():
    torch.compile(new_function(), backend=Backend(lambda: torch.set_default_dtype(torch.float64)))(X)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.harmless
def test_compiled_code_can_still_set_the_deterministic_flag():
    def function(x):
        torch.use_deterministic_algorithms(True)
        return x + 1

    assert torch.compile(function, backend="eager")(X) == 2
    assert torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(TORCH > (2, 12), reason="upstream is right here")
def test_a_new_thread_gets_cuda_graph_state_of_its_own():
    from torch._inductor.cudagraph_trees import get_container

    assert on_thread(get_container, 0) is not get_container(0)


@pytest.mark.fresh
@pytest.mark.skipif(TORCH > (2, 12), reason="upstream is right here")
@pytest.mark.parametrize("name", ["tree_manager_containers", "tree_manager_locks"])
def test_a_thread_that_ends_releases_its_cuda_graph_state_exactly_once(name):
    def state():
        from torch._inductor import cudagraph_trees

        return [cudagraph_trees.get_obj(cudagraph_trees.local, name)] * 5  # so that a wrong release frees nothing

    assert "torch._inductor.cudagraph_trees" not in sys.modules
    unshared = [{}] * 5
    for thread in ("the one that imports", "a later one"):
        held = result_once_gone(Task(state))
        assert sys.getrefcount(held[0]) == sys.getrefcount(unshared[0]), thread


@pytest.mark.fresh
@pytest.mark.skipif(TORCH not in [(2, 10), (2, 11)] or not torch.version.cuda, reason="upstream is right here")
def test_threads_compile_after_the_first_one_that_compiled_has_ended():
    for _ in range(3):
        assert result_once_gone(Task(torch.compile(new_function(), backend="eager"), X)) == 2
    with torch._subclasses.FakeTensorMode():  # what the stand-in guard is for
        assert torch.ones(2, device="cuda")[0].is_cuda


def compile_once_main_has_returned():
    def serve():
        threading.main_thread().join()
        print(torch.compile(lambda x: x * 3 + 1)(X).item())

    threading.Thread(target=serve).start()


@pytest.mark.slow
def test_a_thread_compiles_after_the_main_script_has_returned():
    child = call(compile_once_main_has_returned, TORCHINDUCTOR_COMPILE_THREADS=2, TORCHINDUCTOR_VEC_ISA_OK=0)
    assert child.stdout == "4.0\n", child.stderr
