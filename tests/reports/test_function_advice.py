"""Each piece of advice on a function's recompiles, followed to the letter: the stalls go, and the results stay."""

import json
import re

import pytest
import torch
from support import restart
from test_advice import answer_for, limit_hits
from torch import nn
from torch_support import TORCH, Backend, new_function

import autopatch


def served(make, warm_up, requests, *, is_marked=True, **options):
    """Make a program that returns how often it compiled after its warm-up, and its results."""

    def program(variables=None, more_warm_up=()):
        restart(**variables or {})
        torch.manual_seed(0)
        function = torch.compile(make(), backend=(backend := Backend()), **options)
        for call in (*warm_up, *more_warm_up):
            call(function)
        if is_marked:
            autopatch.mark_ready()
        warm = len(backend.graphs)
        results = [call(function).tolist() for call in requests]
        return len(backend.graphs) - warm, results

    return program


def with_tensors(*shapes, dtype=torch.float32):
    return [lambda function, shape=shape: function(torch.ones(shape, dtype=dtype)) for shape in shapes]


def follow(program, words):
    """Set the report's variables, and warm up with the calls that it lists."""
    (stalls, results), summary, text = answer_for(program)
    advice = " ".join(row["advice"] for row in summary["advice"])
    assert stalls > 0
    assert words in advice, text
    assert "no tested remedy" not in advice, text
    listed = re.findall(r"\((\w+)(\[[\d, ]*\])\)", advice)
    calls = [with_tensors(json.loads(shape), dtype=getattr(torch, dtype))[0] for dtype, shape in listed]
    assert answer_for(lambda: program(summary["variables"], calls))[0] == (0, results), text
    return summary


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 2

    def forward(self, x):
        return x * self.step


def at_step(step):
    return lambda function: (setattr(function._orig_mod, "step", step), function(torch.ones(2)))[1]


def with_an_int(number):
    return lambda function: function(torch.ones(1), number)


def with_a_parameter(rows):
    return lambda function: function(nn.Parameter(torch.ones(rows, rows + 1)))


def with_a_cache(length):
    return lambda function: function([torch.ones(2, length) for _ in range(5)], {"user, key": torch.ones(length)})


NUMBERS = {
    "a size": (new_function, with_tensors(2), with_tensors(3, 5, 6)),
    "a module's input": (nn.ReLU, with_tensors((2, 4)), with_tensors((3, 4), (2, 7), (5, 5))),
    "a module's int": (Counter, [at_step(2)], [*map(at_step, range(3, 15))]),
    "an int": (lambda: lambda x, n: x * n, [with_an_int(2)], [with_an_int(3), with_an_int(4)]),
    "a parameter": (new_function, [with_a_parameter(2)], [*map(with_a_parameter, range(3, 15))]),
    "each layer's cache": (
        lambda: lambda cache, extra: sum(cache) + extra["user, key"],
        [with_a_cache(2)],
        [with_a_cache(3), with_a_cache(4)],
    ),
}


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("what", NUMBERS)
def test_one_variable_ends_the_recompiles_for_a_number_that_varies(what, dynamic, is_marked):
    follow(served(*NUMBERS[what], is_marked=is_marked, dynamic=dynamic), "dynamic_sources")


def test_the_variable_keeps_what_the_job_had_in_it():
    def program(variables=None, more_warm_up=()):
        return inner(variables or {"AUTOPATCH_CONFIG": """compiler.dynamic_sources="L['x'],L['z']",dynamo.verbose=1"""})

    calls = [lambda function, n=n: function(torch.ones(n), torch.ones(n + 5)) for n in (2, 3, 4)]
    inner = served(lambda: lambda x, y: x.sum() + y.sum(), calls[:1], calls[1:], dynamic=False)
    value = follow(program, "varies: y.")["variables"]["AUTOPATCH_CONFIG"]
    assert value == '''dynamo.verbose=1,compiler.dynamic_sources="L['x'],L['z'],L['y']"'''


CALLS = {
    "a size of 1": (with_tensors(3), with_tensors(1), {"dynamic": True}),
    "a warm-up of size 1": (with_tensors(1), with_tensors(3, 4, 5), {}),
    "sizes from 1": (with_tensors(4), with_tensors(1, 2, 3, 9), {"dynamic": False}),
    "a dtype": (with_tensors(2), with_tensors(2, dtype=torch.float64), {}),
    "a rank": (with_tensors(2), with_tensors((2, 2)), {}),
    "no warm-up": ([], with_tensors(2), {}),
}


@pytest.mark.parametrize("what", CALLS)
def test_the_calls_that_a_warm_up_lacks_are_listed(what):
    warm_up, requests, options = CALLS[what]
    follow(served(new_function, warm_up, requests, **options), "The warm-up lacks")


def test_a_string_needs_a_warm_up_with_each_value_whatever_the_comment_says():
    def model(x, task):
        return x + len(task)  # x.shape[0] and its size mismatch are not the cause

    calls = [lambda function, task=task: function(torch.ones(1), task) for task in ("a", "bb", "ccc")]
    program = served(lambda: model, calls[:1], calls[1:])
    (_, results), summary, _ = answer_for(program)
    assert ["with each value of task" in row["advice"] for row in summary["advice"]] == [True]
    assert summary["variables"] == {}
    assert answer_for(lambda: program({}, calls))[0] == (0, results)


def in_mode(mode):
    return lambda function: mode()(function)(torch.ones(2))


def with_threads(count):
    return lambda function: (torch.set_num_threads(count), function(torch.ones(2)))[1]


@pytest.mark.parametrize(
    ("words", "warm_up", "later"),
    [
        ("another grad", in_mode(torch.enable_grad), in_mode(torch.no_grad)),
        ("inference", in_mode(torch.no_grad), in_mode(torch.inference_mode)),
        ("set_num_threads", with_threads(1), with_threads(2)),
    ],
)
def test_the_warm_up_ran_in_another_state(words, warm_up, later):
    (stalls, results), summary, text = answer_for(served(new_function, [warm_up], [later]))
    assert (stalls, [words in row["advice"] for row in summary["advice"]]) == (1, [True]), text
    assert answer_for(served(new_function, [later], [later]))[0] == (0, results)


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("last", [3, 1])
def test_a_training_job_is_told_of_its_short_last_batch(last, is_marked):
    first, *rest = with_tensors((8, 4), (8, 4), (last, 4), (8, 4), (last, 4))
    program = served(lambda: nn.Linear(4, 2), [first], rest, is_marked=is_marked)
    _, summary, text = answer_for(program)
    assert ["last batch" in row["advice"] and "warm" not in row["advice"] for row in summary["advice"]] == [True], text
    if last > 1:
        follow(program, "last batch")
    assert answer_for(served(lambda: nn.Linear(4, 2), [first], rest[::2]))[0][0] == 0  # as with drop_last=True


def test_a_float_learning_rate_is_to_become_a_tensor_and_no_limit_is_raised():
    def fit(lr):
        weight, backend = nn.Parameter(torch.ones(4)), Backend(then="aot_eager")
        weight.grad = torch.ones(4)
        optimizer = torch.optim.SGD([weight], lr=lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = torch.compile(lambda: optimizer.step(), backend=backend)
        for _ in range(12):
            step(), scheduler.step()
        return len(backend.graphs), weight.tolist()

    (compiles, weights), summary, text = answer_for(lambda: fit(0.5))
    assert compiles > 4
    assert ["['lr']" in row["advice"] and "tensor" in row["advice"] for row in summary["advice"]] == [True], text
    assert summary["variables"] == {}
    assert answer_for(lambda: fit(torch.tensor(0.5)))[0] == (1, weights)


@pytest.mark.parametrize("habit", ["a new function", "a reset"])
def test_without_a_tested_remedy_the_report_says_so(habit):
    def request(function):
        if habit == "a reset":
            torch.compiler.reset()
            return function(torch.ones(1), abs)
        return function(torch.ones(1), new_function())

    _, summary, text = answer_for(served(lambda: lambda x, then: then(x), [request], [request] * 2))
    assert ["no tested remedy" in row["advice"] for row in summary["advice"]] == [True], text
    assert "Nothing to change" not in text


WEIGHTS = {f"layer {index}": torch.tensor(index + 1.0) for index in range(12)}


class Lookup:
    def __init__(self, name):
        self.name = name

    def __call__(self, x):
        return x * WEIGHTS[self.name]


class LayerWithABreak(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.lookup = Lookup(name)

    def forward(self, x):
        x = x + 1
        torch._dynamo.graph_break()
        return self.lookup(x) - 1


def test_a_model_that_is_compiled_whole_is_told_which_call_to_disable():
    def run(disables):
        if disables:
            Lookup.__call__ = torch.compiler.disable(Lookup.__call__)
        result = torch.compile(nn.Sequential(*map(LayerWithABreak, WEIGHTS)), backend="eager")(torch.ones(1))
        return limit_hits(), result.item()

    (hits, result), summary, text = answer_for(lambda: run(False))
    assert hits
    assert {"compiler.disable" in row["advice"] and "lookup.name" in row["advice"] for row in summary["advice"]} == {
        True
    }
    assert "in __call__" in summary["advice"][0]["advice"] or TORCH < (2, 9)  # which does not name the line
    assert "whole model" not in text
    assert summary["variables"] == {}
    (hits, same), summary, _ = answer_for(lambda: run(True))
    assert (hits, same, summary["recompiles"]) == (0, result, [])
