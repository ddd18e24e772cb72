"""`torch.compile(dynamic=...)` holds for the calling thread alone."""

import pytest
import torch
from support import Pause, Task, on_thread
from torch._dynamo import config
from torch_support import TORCH, Backend, new_function

import autopatch

pytestmark = [pytest.mark.harmless] if TORCH >= (2, 12) else []  # upstream is right there
X = torch.ones(2)
DEFAULTS, DURING = (True, True), {False: (False, True), True: (True, False)}


def settings():
    return config.automatic_dynamic_shapes, config.assume_static_by_default


def calling(action, dynamic):
    """A compiled function whose graph runs `action`, so that no compile is under way at that time."""
    return torch.compile(
        new_function(), backend=lambda graph, _: lambda *args: (action(), graph(*args))[1], dynamic=dynamic
    )


@pytest.mark.parametrize(("theirs", "mine", "graphs"), [(False, None, 2), (True, None, 2), (False, True, 1)])
def test_a_running_call_does_not_change_what_another_thread_compiles(theirs, mine, graphs):
    pause, backend = Pause(), Backend(during=settings)
    task = Task(calling(pause, theirs), X)
    with pause:
        function = torch.compile(new_function(), backend=backend, dynamic=mine)
        for size in range(2, 6):
            function(torch.ones(size))
    task.result()
    assert backend.seen == [DURING.get(mine, DEFAULTS)] * graphs


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_that_overlap_keep_their_option_and_leave_nothing_changed(dynamic):
    first, second, seen = Pause(), Pause(), []
    early = Task(calling(first, dynamic), X)
    with first:
        late = Task(calling(lambda: (second(), seen.append(settings())), dynamic), X)
        with second:
            first.released.set()
            early.result()
    late.result()
    assert seen == [DURING[dynamic]]
    assert settings() == DEFAULTS


def test_an_assignment_outlasts_another_threads_call():
    task = Task(calling(pause := Pause(), False), X)
    with pause:
        config.assume_static_by_default = False
    task.result()
    assert settings() == (True, False)


@pytest.mark.harmless
def test_nested_calls_and_blocks_act_as_on_stock():
    def outer():
        seen.append(settings())
        calling(lambda: seen.append(settings()), True)(X)
        with config.patch(automatic_dynamic_shapes=True):
            seen.append(settings())
        seen.append(settings())

    seen = []
    on_thread(calling(torch._dynamo.disable(outer), False), X)
    assert seen == [(False, True), (False, False), (True, True), (False, True)]
    assert settings() == DEFAULTS


@pytest.mark.harmless
def test_the_option_still_works_after_uninstall():
    seen = []
    function = calling(lambda: seen.append(settings()), False)
    autopatch.uninstall()
    function(X)
    assert seen == [DURING[False]]
    assert settings() == DEFAULTS
    assert len({type(entry) for entry in config._config.values()}) == 1
