"""Each operation that autopatch wraps, and each place in one where a user's code runs."""

import itertools

import torch
from simulated_device import graphed
from torch._inductor import config as inductor
from torch._inductor import cudagraph_trees
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import Backend, new_function, tuned

X = torch.ones(2)
_keys = itertools.count()


def compile_(during=int):
    assert torch.compile(new_function(), backend=Backend(during))(X).tolist() == [2, 2]


def trace(during=int):
    assert "x + 1" in torch.fx.symbolic_trace(lambda x: (during(), x + 1)[1]).code


def make_lowering():
    graph = make_fx(lambda x: (x.view(2),))(X)

    def lower(during=None):
        with inductor.patch(pre_grad_custom_pass=during and (lambda graph: during()), force_disable_caches=True):
            assert torch._inductor.compile(graph, [X])(X)[0].tolist() == [1, 1]

    return lower


def cold_launch(**options):
    assert tuned(**options).run(None, next(_keys)) in (16, 32)


def in_hook(during):
    cold_launch(pre_hook=lambda *args, **kwargs: during())


def in_do_bench(during):
    kernel = tuned()
    kernel._do_bench = lambda call, quantiles: (during(), [1.0] * 3)[1]
    assert kernel.run(None, 1) == 16


def in_cuda_graph(during):
    """As a custom op in a graph that is warming up."""
    assert graphed(lambda x: (during(), x + 1)[1])(1).tolist() == [2, 2]


def reset():
    torch.compiler.reset()
    cudagraph_trees.reset_cudagraph_trees()  # with a GPU, the line above does it
