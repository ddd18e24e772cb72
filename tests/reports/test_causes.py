"""A recompile's cause comes from the nearest variant, and finding it runs no code of the user's."""

import functools

import pytest
import torch
from support import NOTHING_REPORTED, fork, python

import autopatch

pytestmark = pytest.mark.on_stock(NOTHING_REPORTED)


def last_event():
    return autopatch.report()["events"][-1]


def facts():
    return sorted((guard["kind"], guard["source"]) for guard in last_event()["guards"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_nearest_variant_is_not_the_latest(dynamic):
    def forward(**inputs):
        return inputs["ids"] * inputs.get("mask", 2)

    function = torch.compile(forward, backend="eager", dynamic=dynamic)
    function(ids=torch.ones(4)), function(ids=torch.ones(4), mask=torch.ones(4)), function(ids=torch.ones(1))
    assert [kind for kind, _ in facts()] == ["shape condition" if dynamic else "size 1"]
    assert "ids" in last_event()["cause"]
    assert last_event()["call"] == "(ids=float32[1])"


def test_each_failed_guard_is_listed_with_its_kind():
    def forward(x, y, count, rate, task, flag):
        return x.sum() * count * rate + y.sum() * len(task) + (flag is None)

    function = torch.compile(forward, backend="eager", dynamic=False)
    function(torch.ones(2), torch.ones(2), 2, 0.5, "a", None)
    with torch.no_grad():
        function(torch.ones(3), torch.ones(2, dtype=torch.int64), 3, 0.25, "b", 1)
    kinds = {"x": "size", "y": "argument", "count": "int", "rate": "float", "task": "string", "flag": "argument"}
    assert facts() == sorted([("mode", ""), *((kind, f"L['{name}']") for name, kind in kinds.items())])
    assert last_event()["cause"].count("; ") == 6


@pytest.mark.harmless
def test_no_more_of_the_users_code_runs_than_on_stock():
    def calls_of_users_code():
        calls = []

        class Options:
            shift = 1

            @property
            def scale(self):
                calls.append("property")
                return 2

            def __getattr__(self, name):
                calls.append("getattr")
                raise AttributeError(name)

        class Subclass(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args, **kwargs):
                calls.append("torch function")
                return super().__torch_function__(*args, **kwargs)

        torch._dynamo.config.recompile_limit = 1  # so the second call only looks for the cause
        options, unused = Options(), torch.ones(1).as_subclass(Subclass)
        function = torch.compile(lambda x, o, _: x * o.scale + o.shift, backend="eager", dynamic=False)
        function(torch.ones(2), options, unused), calls.clear(), function(torch.ones(3), options, unused)
        return calls

    assert fork(calls_of_users_code)() == fork(lambda: (autopatch.uninstall(), calls_of_users_code())[1])()


def test_looking_for_the_cause_leaves_the_guards_as_they_were():
    function, x = torch.compile(lambda a, b: a + b, backend="eager", dynamic=False), torch.ones(2)
    function(x, y := torch.ones(2)), function(x, torch.ones(1)), function(x, y), function(x, y)
    assert autopatch.report()["functions"][0]["compiles"] == 2


def test_a_model_behind_a_shared_wrapper_is_named_by_its_own_forward():
    def decorate(func):
        @functools.wraps(func)
        def wrapper(self, *args, **kwargs):
            return func(self, *args, **kwargs)

        return wrapper

    class Encoder(torch.nn.Module):
        @decorate
        def forward(self, x):
            return x + 1

    with autopatch.watch() as events:
        for model in (Encoder(), torch.nn.ReLU(), torch.nn.Tanh()):
            torch.compile(model, backend="eager")(torch.ones(1))
    assert [event["name"].split()[0] for event in events] == ["forward"] * 3
    assert [__file__ in event["name"] for event in events] == [True, False, False]
    assert {event["cause"] for event in events} == {"first call"}


@pytest.mark.slow
def test_the_summary_at_exit_gives_causes():
    code = """
        import torch
        model = torch.compile(lambda pixels: pixels + 1, backend="eager")
        model(torch.ones(2)), model(torch.ones(3))
    """
    assert "1 x tensor 'pixels' size mismatch" in python(code, AUTOPATCH_REPORT=1).stderr


def test_a_new_keyword_is_a_matter_of_arguments():
    function = torch.compile(lambda x, **more: x + sum(value for _, value in more.items()), backend="eager")
    function(torch.ones(1), a=1), function(torch.ones(1), a=1, b=2)
    assert {kind for kind, _ in facts()} == {"argument"}
    assert last_event()["call"] == "(float32[1], a=int, b=int)"
