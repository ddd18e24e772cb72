"""Random numbers around a compile: stock's by default, and not rewound with `keep-random-streams`."""

import random
import sys
import threading

import pytest
import torch
from support import Pause, Task, restart, states
from torch_support import Backend, new_function

DRAWS = {"torch": lambda: torch.rand(4).tolist(), "random": random.random}
PATCH = "keep-random-streams"


def draw_all():
    return [draw() for draw in DRAWS.values()]


def seed():
    random.seed(0), torch.manual_seed(0)


@pytest.mark.harmless
@pytest.mark.parametrize("backend", ["aot_eager", Backend(draw_all)], ids=["in a traced function", "in a backend"])
def test_by_default_a_busy_thread_changes_no_number_and_nothing_is_profiled(backend):
    @torch.compiler.allow_in_graph
    def jitter(x):
        profilers.add(sys.getprofile())
        return x * random.uniform(0.9, 1.1)

    def numbers():
        torch.compiler.reset(), seed()
        return torch.compile(lambda x: jitter(x) + 1, backend=backend)(torch.ones(1)).item(), draw_all()

    def poll():
        while not threading.Event().wait(0.001):
            pass

    profilers = set()
    alone = numbers()
    Task(poll)
    assert numbers() == alone
    assert profilers == {None}


@pytest.mark.parametrize(
    ("enable", "disable", "state"),
    [(PATCH, "", "applied"), ("", "", "disabled"), ("", PATCH, "disabled"), (PATCH, PATCH, "disabled")],
)
def test_it_is_opt_in(enable, disable, state):
    restart(AUTOPATCH_ENABLE=enable, AUTOPATCH_DISABLE=disable)
    assert states()[PATCH] == state
    assert states()["compile-once"] == "applied"


@pytest.mark.parametrize("then", [None, "aot_eager"])
@pytest.mark.parametrize("library", DRAWS)
def test_another_threads_numbers_do_not_come_again(library, then):
    restart(AUTOPATCH_ENABLE=PATCH)
    pause = Pause()
    compiling = Task(torch.compile(new_function(), backend=Backend(pause, then)), torch.ones(1))
    with pause:
        during = DRAWS[library]()
    compiling.result()
    assert DRAWS[library]() != during


@pytest.mark.slow
def test_a_thread_that_draws_all_the_time_gets_its_seeds_numbers():
    def numbers(go_on):
        seed()
        return [draw_all() for _ in iter(go_on, False)]

    def compile_some():
        for _ in range(3):
            torch.compile(lambda x: torch.dropout(x, 0.5, False) + 1, backend="aot_eager")(torch.ones(1))
            torch.compiler.reset()

    restart(AUTOPATCH_ENABLE=PATCH)
    task = Task(compile_some)
    beside = numbers(lambda: not task.done())
    assert beside == numbers(iter([True] * len(beside) + [False]).__next__)


@pytest.mark.harmless
def test_the_known_places_draw_what_they_do_on_stock_and_leave_the_streams_alone():
    class Drawing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)

        def forward(self, x):
            return self.first(x) - self.second(x) + random.randint(1, 9) + constant()

    def numbers():
        torch.compiler.reset(), seed()
        return torch.compile(Drawing().forward, backend="aot_eager")(torch.ones(2)).tolist(), draw_all()

    constant = torch.compiler.assume_constant_result(lambda: torch.rand(1).item())
    stock = numbers()
    restart(AUTOPATCH_ENABLE=PATCH)
    assert numbers() == stock
