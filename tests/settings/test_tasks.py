"""The main thread's asyncio tasks that save, assign and restore a setting, and those that only assign it."""

import asyncio
import contextvars
import itertools
import pickle

import pytest
from support import on_thread
from torch._dynamo import config
from torch_support import per_context

pytestmark = per_context


def limit():
    return config.recompile_limit


async def take_turns(order, *programs):
    """Each program is a generator, and runs in a task of its own. `order` says whose step comes next."""

    async def run(program, turn):
        while await turn.get():
            next(program, None)
            turn.task_done()

    turns = [asyncio.Queue() for _ in programs]
    tasks = [asyncio.create_task(run(*pair)) for pair in zip(programs, turns, strict=True)]
    for index in order:
        turns[index].put_nowait(True)
        await turns[index].join()
    for turn in turns:
        turn.put_nowait(False)
    await asyncio.gather(*tasks)


def save_assign_restore(value):
    saved = limit()
    yield
    config.recompile_limit = value
    yield
    assert limit() == value
    config.recompile_limit = saved


@pytest.mark.harmless
@pytest.mark.parametrize("values", [(5, 5), (5, 6), (8, 5)])
def test_after_all_have_restored_in_any_order_the_value_is_what_it_was(values):
    for order in set(itertools.permutations([0, 0, 0, 1, 1, 1])):
        asyncio.run(take_turns(order, *map(save_assign_restore, values)))
        assert limit() == 8, order
        assert on_thread(limit) == 8, order


def test_other_threads_see_the_passing_value_and_a_restore_undoes_no_other_assignment():
    def assign_and_look():
        seen.append(on_thread(lambda: contextvars.Context().run(limit)))
        config.recompile_limit = 84
        yield

    seen = []
    asyncio.run(take_turns([0, 0, 1, 0], save_assign_restore(5), assign_and_look()))
    assert seen == [5]
    assert limit() == 84


def test_a_plain_assignment_reaches_other_tasks_while_its_task_runs():
    def start_up():
        config.recompile_limit = 84
        yield

    seen = []
    asyncio.run(take_turns([0, 1], start_up(), (seen.append(limit()) for _ in [0])))
    assert seen == [84]


def test_a_task_that_reads_and_assigns_and_never_restores_reaches_everyone_when_it_ends():
    async def start_up():
        config.recompile_limit = max(limit(), 84)

    config.save_config()
    asyncio.run(start_up())
    assert limit() == 84
    assert on_thread(limit) == 84
    assert pickle.loads(config.save_config())["recompile_limit"] == 84
