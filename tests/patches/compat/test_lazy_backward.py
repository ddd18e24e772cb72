"""A graph's first backward pass compiles it, outside dynamo's lock."""

import pytest
import torch
from support import Pause, Task, on_thread
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch_support import TORCH, new_function

pytestmark = [pytest.mark.harmless] if TORCH >= (2, 11) else []  # upstream is right there


def square(while_compiling_backward):
    def forward(graph, _):
        return make_boxed_func(graph.forward)

    def backward(graph, inputs):
        while_compiling_backward()
        return forward(graph, inputs)

    return torch.compile(lambda x: (x * x).sum(), backend=aot_autograd(fw_compiler=forward, bw_compiler=backward))


def gradient(function, value):
    x = torch.tensor([float(value)], requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].item()


def test_two_backward_compiles_overlap():
    task = Task(gradient, square(pause := Pause()), 3)
    with pause:
        assert on_thread(gradient, square(int), 4) == 8
    assert task.result() == 6


def test_a_forward_compile_during_a_backward_one_keeps_its_own_metrics():
    torch._dynamo.utils.clear_compilation_metrics()
    task = Task(gradient, square(pause := Pause()), 3)
    with pause:
        torch.compile(new_function(), backend="eager")(torch.ones(1))
    task.result()
    records = [record for record in torch._dynamo.utils.get_compilation_metrics() if not record.is_runtime]
    assert [record.is_forward for record in records] == [True, True, False]
