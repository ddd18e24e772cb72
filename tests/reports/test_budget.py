"""`autopatch.budget` and `pytest.mark.compile_budget`."""

import sys
import textwrap

import pytest
import sample_kernels
import torch
from support import Pause, Task, on_thread, python, restart, run
from torch_support import TORCH, TRITON, Backend, fake_gpu, new_function, tuned

import autopatch

pytestmark = pytest.mark.on_stock("a budget cannot be checked")
X = torch.ones(2)


def compiled(function=None, **options):
    return torch.compile(function or new_function(), **{"backend": "eager", "dynamic": False} | options)


def message_of(work, **limits):
    with pytest.raises(AssertionError) as caught, autopatch.budget(**limits):
        work()
    return str(caught.value)


def test_a_block_within_its_budget_passes_and_an_argument_that_is_left_out_has_no_limit():
    function = compiled()
    with autopatch.budget(compiles=1, graph_breaks=0):
        function(X), function(X)
    with autopatch.budget(compiles=0):
        function(X)
    with autopatch.budget(graph_breaks=0):
        function(torch.ones(3)), function(torch.ones(4))


def test_the_message_has_each_cause_in_full_with_the_users_line():
    def model(pixels, *, scale):
        return pixels * scale  # a comment that must not be cut off, however long it goes on and on and on

    function = compiled(model)
    function(X, scale=2)
    message = message_of(lambda: function(torch.ones(5), scale=3), compiles=0)
    assert "compiles: 1, but the budget is 0" in message
    assert "expected 2, actual 5" in message
    assert "scale == 2, actual 3" in message
    assert "on and on and on" in message or TORCH < (2, 9)  # whose guards do not quote the line
    assert f"called at {__file__}:{model.__code__.co_firstlineno + 5} with (float32[5], scale=int)" in message


def test_other_threads_tunings_and_kernels_count():
    assert "compile of" in message_of(lambda: on_thread(compiled(), X), compiles=0)
    assert "tuning of" in message_of(lambda: tuned().run(None, 1), compiles=0)
    if TRITON >= (3, 5):
        fake_gpu()
        assert "kernel compile of" in message_of(lambda: sample_kernels.write_block_size[(1,)](X, 1, 4), compiles=0)


def test_a_compile_that_has_not_ended_with_the_block_counts():
    pause, tasks = Pause(), []

    def begin_a_compile():
        tasks.append(Task(compiled(backend=Backend(pause)), X))
        pause.__enter__()

    assert "still running" in message_of(begin_a_compile, compiles=0)
    pause.__exit__(), tasks[0].result()


def test_graph_breaks_count_once_for_each_place():
    def inner(x):
        print(end="")
        return x * 2

    def in_a_loop(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    def work():
        for size in (2, 3):
            compiled(lambda x: inner(x + 1).sin())(torch.ones(size)), compiled(in_a_loop)(torch.ones(size))

    message = message_of(work, graph_breaks=1)
    assert "graph breaks: 2," in message
    assert f"{__file__}:{inner.__code__.co_firstlineno + 1}:" in message
    assert f"{__file__}:{in_a_loop.__code__.co_firstlineno + 3}:" in message


def test_a_call_past_the_limit_fails_any_budget():
    torch._dynamo.config.recompile_limit = 1
    function = compiled()
    function(X)
    for size in (3, 4):
        assert "uncompiled calls: 1," in message_of(lambda size=size: function(torch.ones(size)))


def test_the_blocks_own_error_comes_first():
    with pytest.raises(ZeroDivisionError), autopatch.budget(compiles=0):
        compiled()(X), 1 / 0


@pytest.mark.harmless
@pytest.mark.parametrize(
    "blind",
    [
        lambda: restart(AUTOPATCH=0),
        autopatch.uninstall,
        lambda: restart(AUTOPATCH_ONLY="core"),
        lambda: restart(AUTOPATCH_DISABLE="jit-report"),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: setattr(torch._dynamo.config, "disable", True),
    ],
)
@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_budget_that_cannot_record_is_an_error(blind, when):
    if when == "before":
        blind()
    with pytest.raises(autopatch.AutopatchError, match="cannot be checked"), autopatch.budget(compiles=9):
        blind()


@pytest.mark.harmless
@pytest.mark.parametrize("limit", [-1, 1.5, "0", True])
def test_a_limit_must_be_a_count(limit):
    with pytest.raises(autopatch.AutopatchError, match="whole number"), autopatch.budget(compiles=limit):
        pass


TESTS = """
    import unittest, pytest, torch
    model = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)

    @pytest.mark.compile_budget(compiles=1)
    @pytest.mark.parametrize("again", [0, 1])
    def test_within(again):
        model(torch.ones(2))

    @pytest.mark.compile_budget(compiles=0)
    def test_over_though_an_earlier_test_has_compiled_it():
        model(torch.ones(2))

    @pytest.mark.compile_budget(compiles=0)
    class TestClass(unittest.TestCase):
        def test_over(self):
            model(torch.ones(2))

    def test_unmarked():
        model(torch.ones(3))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "variables", "summary"),
    [
        ([], {}, "2 failed, 3 passed in"),
        pytest.param(["-n2"], {}, "2 failed, 3 passed in", marks=pytest.mark.matrix),
        pytest.param([], {"AUTOPATCH": 0}, "4 failed, 1 passed in", marks=pytest.mark.harmless),
    ],
    ids=["plain", "xdist", "off"],
)
def test_the_marker_fails_the_test_itself(options, variables, summary, tmp_path):
    (tmp_path / "test_model.py").write_text(textwrap.dedent(TESTS))
    command = sys.executable, "-m", "pytest", "-q", "--strict-markers", "-W", "ignore::DeprecationWarning", *options
    assert summary in run(*command, cwd=tmp_path, check=False, **variables).stdout


@pytest.mark.harmless
def test_the_plugin_imports_no_torch():
    loaded = python("import sys, autopatch.pytest_plugin; print(*sys.modules)").stdout.split()
    ours = {name.removeprefix("autopatch") for name in loaded if name.startswith(("torch", "autopatch"))}
    assert ours == {"", ".core", ".core.about", ".core.errors", ".pytest_plugin"}
