"""Ways into inductor that do not pass dynamo's lock."""

import pytest
import torch
from support import Pause, Task
from test_lazy_backward import gradient, square
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, new_function

X = torch.ones(2)


def lower(in_pass=None):
    with config.patch(pre_grad_custom_pass=in_pass, force_disable_caches=True):
        return torch._inductor.compile(make_fx(lambda x: (x.view(2),))(X), [X])(X)[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("other", [lower, lambda: torch.compile(torch.clone, backend="eager")(X).tolist()])
def test_a_direct_call_takes_turns(other):
    first = Task(lower, pause := Pause())
    with pause:
        second = Task(other).until_blocked()
        assert not second.done()
    assert [first.result(90), second.result(90)] == [[1, 1]] * 2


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
    assert ([task.result() for task in tasks], len(compiles)) == ([6, 8], 1)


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
