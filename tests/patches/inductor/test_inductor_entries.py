"""Ways into inductor that do not pass dynamo's lock."""

import pytest
import torch
from support import Pause, Task, messages
from test_lazy_backward import gradient, square
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, new_function

X = torch.ones(2)


def lower(in_pass=None):
    with config.patch(pre_grad_custom_pass=in_pass, force_disable_caches=True):
        return torch._inductor.compile(make_fx(lambda x: (x.view(2),))(X), [X])(X)[0].tolist()


@pytest.mark.slow
@pytest.mark.harmless
@pytest.mark.parametrize("other", [lower, lambda: torch.compile(torch.clone, backend="eager")(X).tolist()])
def test_a_direct_call_holds_up_no_other_thread(other, caplog):
    first = Task(lower, pause := Pause())
    with pause:
        assert Task(other).result(90) == [1, 1]
    assert first.result(90) == [1, 1]
    assert messages(caplog) == []


@pytest.mark.fresh
@pytest.mark.on_stock("")
def test_threads_that_first_call_inductor_together_register_its_patterns_once():
    from torch._inductor.fx_passes import misc_patterns

    def register(*args):
        calls.append(pause())
        return stock(*args)

    calls, pause, stock = [], Pause(), misc_patterns._misc_patterns_init
    misc_patterns._misc_patterns_init = register
    tasks = [Task(lower)]
    assert pause.reached.wait(90)
    with pause:
        tasks.append(Task(lower).until_blocked())
    assert [task.result(90) for task in tasks] == [[1, 1]] * 2
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.harmless
def test_a_direct_call_that_takes_dynamos_lock_and_a_compile_do_not_stall_each_other(caplog):
    def in_pass(graph):
        pause()
        with torch._dynamo.convert_frame.compile_lock:  # as for a backward graph that is compiled at once
            make_fx(new_function())(X)

    pause = Pause()
    direct = Task(lower, in_pass)
    with pause:
        compiling = Task(torch.compile(new_function(), backend=Backend(in_backend := Pause())), X)
        assert in_backend.reached.wait(10)
    in_backend.released.set()
    assert direct.result(90) == [1, 1]
    assert compiling.result().tolist() == [2, 2]
    assert messages(caplog) == []


@pytest.mark.slow
@pytest.mark.harmless
def test_a_backend_may_lower_on_a_helper():
    torch.compile(new_function(), backend=(backend := Backend(lambda: Task(lower).result(90))))(X)
    assert backend.seen == [[1, 1]]


@pytest.mark.skipif(
    not hasattr(torch._functorch._aot_autograd.runtime_wrappers, "_AutogradBackwardCompiler"), reason="see limits.md"
)
def test_a_backward_graph_compiles_once():
    compiles, pause = [], Pause()
    function = square(lambda: compiles.append(pause()))
    tasks = [Task(gradient, function, 3)]
    with pause:
        tasks.append(Task(gradient, function, 4).until_blocked())
    assert [task.result() for task in tasks] == [6, 8]
    assert len(compiles) == 1


@pytest.mark.slow
@pytest.mark.harmless
def test_calls_that_compile_nothing_do_not_wait_for_a_direct_call():
    inner = torch.compiler.disable(lambda x: x + 1, recursive=False)
    function = torch.compile(lambda x: inner(x * 2) * 3, backend="eager")
    function(X)
    lowering = Task(lower, pause := Pause())
    with pause:
        assert Task(function, X).result(10).tolist() == [9, 9]
    assert lowering.result(90) == [1, 1]
