"""The main thread's asyncio tasks that save, assign and restore a setting, and those that only assign it."""

import asyncio
import contextvars
import itertools
import pickle
import queue
import threading

import pytest
from support import LONG, on_thread, python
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
@pytest.mark.parametrize("values", [(5, 5), (5, 6), (8, 5), (64, 64), (64, 5), (64, 32)])
def test_after_all_have_restored_in_any_order_the_value_is_what_it_was(values):
    for order in set(itertools.permutations([0, 0, 0, 1, 1, 1])):
        asyncio.run(take_turns(order, *map(save_assign_restore, values)))
        assert limit() == 8, order
        assert on_thread(limit) == 8, order


def test_nobody_else_sees_the_passing_value_and_a_restore_undoes_no_other_assignment():
    def assign_and_look():
        seen.append(on_thread(lambda: contextvars.Context().run(limit)))
        config.recompile_limit = 84
        yield

    seen = []
    asyncio.run(take_turns([0, 0, 1, 0], save_assign_restore(5), assign_and_look()))
    assert seen == [8]
    assert limit() == 84


def test_a_plain_assignment_reaches_other_tasks_while_its_task_runs():
    def start_up():
        config.recompile_limit = 84
        yield

    seen = []
    asyncio.run(take_turns([0, 1], start_up(), (seen.append(limit()) for _ in [0])))
    assert seen == [84]


def test_a_task_that_raises_a_limit_reaches_everyone():
    async def start_up():
        config.recompile_limit = max(limit(), 84)

    config.save_config()
    asyncio.run(start_up())
    assert limit() == 84
    assert on_thread(limit) == 84
    assert pickle.loads(config.save_config())["recompile_limit"] == 84


@pytest.mark.harmless
def test_a_task_reads_back_what_it_assigned_whatever_others_assign():
    first, second = contextvars.copy_context(), contextvars.copy_context()
    first.run(setattr, config, "repro_level", 3)
    second.run(setattr, config, "repro_level", 4)
    config.repro_level = 5
    assert [context.run(lambda: config.repro_level) for context in (first, second)] == [3, 4]


@pytest.mark.parametrize("reader", ["the main thread", "the parent task", "torch"])
def test_only_the_tasks_own_read_keeps_its_assignment_private(reader):
    async def child():
        if reader == "torch":
            with config.patch(repro_level=1):
                pass
        config.repro_level = 3

    async def parent():
        assert reader != "the parent task" or config.repro_level == 2
        await asyncio.create_task(child())

    assert reader != "the main thread" or config.repro_level == 2
    asyncio.run(parent())
    assert config.repro_level == 3


def test_a_thread_that_a_task_starts_follows_that_tasks_later_assignments():
    async def notebook():
        config.repro_level = 3
        thread.start()
        config.repro_level = 4
        go.set()

    go, seen = threading.Event(), queue.Queue()
    thread = threading.Thread(target=lambda: go.wait(LONG) and seen.put(config.repro_level))
    asyncio.run(notebook())
    assert seen.get(timeout=LONG) == 4


def test_torch_may_be_imported_first_inside_a_task():
    code = """
        import asyncio, threading

        async def load():
            from torch._dynamo import config
            config.repro_level = config.repro_level + 1
            return config

        config = asyncio.run(load())
        config.repro_level = config.repro_level + 5
        threading.Thread(target=lambda: print(config.repro_level)).start()
    """
    assert python(code).stdout.strip() == "7"
