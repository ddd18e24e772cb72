"""Calls that run uncompiled, past a limit or under `eager_on_recompile`."""

import contextlib
import importlib

import pytest
import torch
from support import fork, on_thread, our_calls
from torch_support import Backend, new_function

import autopatch

native = torch._C._dynamo.eval_frame


def compiled(*sizes, backend="eager"):
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    for size in sizes:
        function(torch.ones(size))
    return function


def count():
    return sum(row["count"] for row in autopatch.report()["not_compiled"] if row["outcome"] == "uncompiled")


def past_the_limit(**options):
    torch._dynamo.config.recompile_limit = 2
    return compiled(2, 3, 4, **options)


@pytest.mark.parametrize("cause", ["a limit", "the stance"])
def test_each_call_that_ran_no_graph_is_counted_and_watched(cause):
    backend = Backend()
    function = past_the_limit(backend=backend) if cause == "a limit" else compiled(2, 3, backend=backend)
    if cause == "the stance":
        torch.compiler.set_stance("eager_on_recompile")
        function(torch.ones(4))
    function(torch.ones(5))
    with autopatch.watch() as events:
        for size in (2, 6, 3, 7):
            on_thread(function, torch.ones(size))
    expected = [("uncompiled", f"(float32[{size}])") for size in (6, 7)]
    assert [(event["outcome"], event["call"]) for event in events] == expected
    assert (count(), len(backend.runs)) == (4, 4)
    assert autopatch.report()["stalls"] == 0


@pytest.mark.parametrize("stance", ["default", "fail_on_recompile"])
def test_another_functions_recompile_or_rejection_is_not_counted(stance):
    other, limited = compiled(2), past_the_limit()
    limited(torch.ones(5))
    compiled(2)  # a first compile takes nothing back
    with autopatch.watch() as events, torch.compiler.set_stance(stance), contextlib.suppress(RuntimeError):
        other(torch.ones(3))
    assert [event["outcome"] for event in events] == ["compiled" if stance == "default" else "rejected"]
    assert count() == 2


def test_under_the_stance_a_function_that_was_never_compiled_counts_and_a_warm_model_does_not():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x * 2

    models = [Model(), torch.nn.ReLU()]
    for model in models:
        torch.compile(model, backend="eager")(torch.ones(1))
    torch.compiler.set_stance("eager_on_recompile")
    for model in models:
        torch.compile(model, backend="eager")(torch.ones(1))
    assert count() == 0
    compiled(1, 1)
    assert count() == 2


def test_a_forked_worker_counts_its_own():
    function = past_the_limit()
    assert fork(lambda: (function(torch.ones(9)), function(torch.ones(8)), count())[-1])() == 2


@pytest.mark.harmless
def test_a_limit_that_raises_runs_nothing_uncompiled():
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        past_the_limit()
    assert count() == 0


@pytest.mark.harmless
def test_a_program_pays_nothing_before_a_limit_hit():
    function = compiled(2, 3)
    assert "after_lookup" not in our_calls(lambda: function(torch.ones(2)))
    assert native.set_guard_complete_hook(None) is None


@pytest.mark.harmless
@pytest.mark.parametrize("when", ["before", "after"])
def test_guard_collectives_keep_their_hook(when):
    def vote(is_hit):
        votes.append(is_hit)
        return is_hit and len(votes) != 2  # another rank has missed

    votes, backend = [], Backend()
    importlib.import_module("torch._dynamo.distributed")._GUARD_PG = object()  # as after the first collective
    if when == "before":
        assert native.set_guard_complete_hook(vote) is None
    past_the_limit()
    if when == "after":
        assert torch.compiler.set_enable_guard_collectives(True) is False
        assert torch.compiler.set_enable_guard_collectives(False) is True
        assert native.set_guard_complete_hook(vote) is None
    votes.clear()
    compiled(2, 2, 2, backend=backend)
    assert (votes, len(backend.graphs)) == ([True, True], 2)
    autopatch.uninstall()
    assert native.set_guard_complete_hook(None) is vote
