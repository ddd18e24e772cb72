"""Settings and torch.compile."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Pause, Task, on_thread, restart
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, new_function, per_context


def limit():
    return dynamo.recompile_limit


def plain_form(backend):
    return torch.compile(new_function(), backend=backend)


def decorator_form(backend):
    return torch.compile(backend=backend)(new_function())


def module_form(backend):
    class Model(torch.nn.Module):
        forward = staticmethod(new_function())

    model = Model()
    model.compile(backend=backend)
    return model


@per_context
def test_a_pool_thread_compiles_up_to_the_main_threads_limit():
    dynamo.recompile_limit, backend = 40, Backend()
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    list(ThreadPoolExecutor(1).map(function, map(torch.ones, range(2, 14))))
    assert len(backend.graphs) == 12


@per_context
@pytest.mark.parametrize("form", [plain_form, decorator_form, module_form])
def test_only_the_limits_that_a_loader_raises_reach_other_threads_compiles(form):
    backend = Backend(lambda: (limit(), dynamo.accumulated_recompile_limit, dynamo.verbose))

    def load():
        dynamo.recompile_limit, dynamo.accumulated_recompile_limit, dynamo.verbose = 84, 500, True
        return form(backend)

    on_thread(on_thread(load), torch.ones(2))
    assert backend.seen == [(84, 500, False)]


@per_context
def test_a_raised_limit_ranks_between_the_main_thread_and_the_environment():
    restart(AUTOPATCH_RECOMPILE_LIMIT=20)
    backend = Backend(limit)

    def load():
        dynamo.recompile_limit = 84
        return torch.compile(new_function(), backend=backend, dynamic=False)

    function = on_thread(load)
    function(torch.ones(2))
    dynamo.recompile_limit = 50
    function(torch.ones(3))
    assert backend.seen == [84, 50]


@pytest.mark.harmless
@per_context
def test_a_function_keeps_neither_a_lower_limit_nor_the_fail_flag_of_its_loader():
    def load():
        dynamo.recompile_limit, dynamo.fail_on_recompile_limit_hit = 1, True
        return torch.compile(new_function(), backend=backend, dynamic=False)

    backend = Backend()
    function = on_thread(load)
    function(torch.ones(2)), function(torch.ones(3))
    assert len(backend.graphs) == 2


@per_context
def test_one_compile_and_its_pool_tasks_see_one_set_of_values():
    dynamo.recompile_limit, pause, pool = 20, Pause(), ThreadPoolExecutor(1)
    backend = Backend(lambda: (limit(), pause(), limit(), pool.submit(limit).result()))
    function = plain_form(backend)
    call = Task(lambda: (function(torch.ones(2)), limit())[1])
    with pause:
        dynamo.recompile_limit = 84
    assert call.result() == 84
    assert backend.seen == [(20, None, 20, 20)]


@per_context
@pytest.mark.on_stock("the pause was never reached")
def test_inductor_called_directly_sees_one_set_of_values():
    def look(graph):
        seen.extend([limit(), pause(), limit()])
        raise ZeroDivisionError

    dynamo.recompile_limit, inductor.post_grad_custom_pre_pass, inductor.fx_graph_cache = 20, look, False
    seen, pause, graph = [], Pause(), make_fx(lambda x: (x + 1,), tracing_mode="fake")(torch.ones(2))
    task = Task(torch._inductor.compile_fx.compile_fx_inner, graph, [next(iter(graph.graph.nodes)).meta["val"]])
    with pause:
        dynamo.recompile_limit = 84
    assert bool(task.exception())
    assert seen == [20, None, 20]


@per_context
def test_the_successors_of_a_compiles_pool_task_see_later_assignments():
    def step():
        return pause(), pool.submit(limit)

    pause, pool = Pause(), ThreadPoolExecutor(1)
    plain_form(backend := Backend(lambda: pool.submit(step)))(torch.ones(2))
    with pause:
        dynamo.recompile_limit = 84
    assert backend.seen[0].result()[1].result() == 84


@per_context
def test_a_compile_leaves_nothing_that_hides_a_later_assignment():
    pool = ThreadPoolExecutor(1)
    pool.submit(torch.compile(new_function(), backend="aot_eager", dynamic=False), torch.ones(2)).result()
    inductor.deterministic, dynamo.assume_static_by_default, dynamo.automatic_dynamic_shapes = True, False, False
    assert pool.submit(lambda: (inductor.deterministic, dynamo.assume_static_by_default)).result() == (True, False)


@pytest.mark.harmless
def test_arguments_of_torch_compile_outrank_assignments_and_stay_in_the_call():
    dynamo.automatic_dynamic_shapes, backend = True, Backend(lambda: dynamo.automatic_dynamic_shapes)
    torch.compile(new_function(), backend=backend, dynamic=False)(torch.ones(2))
    assert backend.seen == [False]
    assert dynamo.automatic_dynamic_shapes


@pytest.mark.harmless
def test_torch_compile_returns_torchs_own_object():
    def load():
        dynamo.recompile_limit = 84
        return torch.compile(torch.nn.Linear(2, 2), backend="eager")

    model, x = on_thread(load), torch.ones(2)
    assert type(model) is torch._dynamo.OptimizedModule
    assert b"autopatch" not in pickle.dumps(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager")):
        assert torch.equal(twin(x), model(x))


@pytest.mark.harmless
def test_no_graph_break_and_no_recompile():
    def function(x):
        inner = torch.compile(lambda y: y * 2, backend="eager")
        return inner(x) + dynamo.recompile_limit + torch.compiler.is_compiling()

    backend = Backend()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    results = [compiled(torch.ones(1)), on_thread(compiled, torch.ones(1)), compiled(torch.ones(1))]
    assert [result.item() for result in results] == [11] * 3
    assert len(backend.graphs) == 1


@pytest.mark.harmless
def test_patch_dynamo_config_inside_compiled_code():
    def function(x):
        with torch._dynamo.patch_dynamo_config(verbose=True):
            return x + 1

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)) == 2
    assert not dynamo.verbose
    assert not on_thread(lambda: dynamo.verbose)


@pytest.mark.harmless
def test_non_recursive_disable_still_skips_one_frame():
    def inner(x):
        return x + 1 if torch.compiler.is_dynamo_compiling() else x

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return inner(x + 10 if torch.compiler.is_dynamo_compiling() else x)

    assert torch.compile(lambda x: skipped(x), backend="eager")(torch.zeros(1)) == 1


@pytest.mark.harmless
def test_compiled_code_that_reads_a_setting_follows_it():
    def function(x):
        return x + dynamo.recompile_limit + inductor.max_autotune

    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=False)
    assert compiled(torch.zeros(1)) == 8
    dynamo.recompile_limit = 20
    with inductor.patch(max_autotune=True):
        assert compiled(torch.zeros(1)) == 21
