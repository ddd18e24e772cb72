"""User code that runs under one of our locks hands an operation to another thread, and waits for it."""

import operations
import pytest
import torch
from support import HELPERS, messages, restart, states
from torch_support import TORCH, new_function

from autopatch.core import locks

pytestmark = [pytest.mark.harmless, pytest.mark.slow]

PLACES = {
    "backend": lambda: operations.compile_,
    "inductor pass": operations.make_lowering,
    "traced function": lambda: operations.trace,
    "hook": lambda: operations.in_hook,
    "do_bench": lambda: operations.in_do_bench,
    "CUDA graph": lambda: operations.in_cuda_graph,
}
NEVER_ENDS_ON_STOCK = {("backend", "compile"), ("backend", "reset")}  # it holds dynamo's lock around a backend
MAY_RAISE_ON_STOCK = {("traced function", "compile"), ("traced function", "warm call")}  # the trace catches them
# docs/limits.md lists these. They wait only if they are handed over by a plain queue.
WAITS = {
    *((place, name) for place in ("backend", "traced function") for name in ("trace", "inductor")),
    ("traced function", "compile"),
    ("hook", "cold launch"),
    ("do_bench", "cold launch"),
}


def warm_call():
    function = torch.compile(new_function(), backend="eager")
    function(operations.X)
    return lambda: function(operations.X)


OPERATIONS = {
    "compile": lambda: operations.compile_,
    "warm call": warm_call,
    "trace": lambda: operations.trace,
    "inductor": operations.make_lowering,
    "cold launch": lambda: operations.cold_launch,
    "reset": lambda: operations.reset,
}
PAIRS = [(place, name) for place in PLACES for name in OPERATIONS if (place, name) not in NEVER_ENDS_ON_STOCK]


@pytest.mark.parametrize(("place", "name"), PAIRS)
def test_what_ends_on_stock_ends_and_only_a_queues_helper_waits(place, name, caplog):
    def hand_over():
        if len(outcomes) < 2:  # the second time, nobody waits again
            outcomes.append(None)
            outcomes[-1] = outcome_of(lambda: helper(operation))

    def outcome_of(function):
        try:
            function()
        except (RuntimeError, NameError) as error:
            return repr(error)

    if (place, name) == ("inductor pass", "reset") and TORCH < (2, 10):
        pytest.skip("on stock too, the reset removes the pass's timer, and inductor raises KeyError")
    restart(AUTOPATCH_AUTOTUNE_WAIT=0.3)
    locks.SHORT_WAIT = locks.LONG_WAIT = 0.3
    for kind, make_helper in HELPERS.items():
        helper, run_place, operation, outcomes = make_helper(), PLACES[place](), OPERATIONS[name](), []
        run_place(hand_over)
        waits = any("waited" in message for message in messages(caplog))
        must_wait = kind == "queue" and (place, name) in WAITS and states()["fx-turns"] == "applied"
        assert outcomes
        assert waits == must_wait, kind
        assert [error for error in outcomes if error and (place, name) not in MAY_RAISE_ON_STOCK] == []
