"""A recompile limit that a thread or task raises is the default for all."""

import contextvars
import gc
import multiprocessing

import pytest
from support import on_thread, restart
from test_rules import assign, limit, started_pool
from torch._dynamo import config
from torch_support import per_context

import autopatch
from autopatch.settings.views import Override

pytestmark = per_context


def task():
    context = contextvars.copy_context()
    context.run(limit)
    return context.run


@pytest.mark.parametrize("actor", [started_pool, task])
def test_the_highest_holds_until_its_owner_assigns_again(actor):
    first, second = actor(), actor()
    seen = []
    for who, value in [(first, 100), (second, 64), (first, 32), (second, 3), (first, 8)]:
        who(assign, value)
        seen.append(limit())
    assert seen == [100, 100, 64, 32, 8]


def test_it_outlives_its_thread_and_ranks_above_a_variable_and_below_the_main_thread():
    restart(AUTOPATCH_RECOMPILE_LIMIT=20)
    on_thread(assign, 16)
    assert limit() == 20
    on_thread(assign, 64)
    found = autopatch.explain("dynamo.recompile_limit")
    assert (found.value, found.rule) == (64, "raised")
    assign(4)
    assert (limit(), on_thread(limit)) == (4, 4)


def test_the_accumulated_limit_is_raised_too_but_no_other_setting():
    def load():
        config.accumulated_recompile_limit, config.repro_level, config.fail_on_recompile_limit_hit = 999, 4, True

    on_thread(load)
    assert (config.accumulated_recompile_limit, config.repro_level) == (999, 2)
    assert not config.fail_on_recompile_limit_hit


@pytest.mark.harmless
def test_an_assignment_in_a_patch_and_a_write_by_torch_stay_private():
    worker = started_pool()
    worker((block := config.patch(recompile_limit=64)).__enter__)
    worker(assign, 100)
    on_thread(exec, "config.recompile_limit = 999", {"__name__": "torch.some_module", "config": config})
    assert limit() == 8
    worker(block.__exit__, None, None, None)


@pytest.mark.harmless
def test_the_main_thread_does_not_keep_a_limit_that_a_worker_raised_for_a_moment():
    worker = started_pool()
    worker(assign, 64)
    saved = limit()
    assign(5), worker(assign, 8), assign(saved)
    assert limit() == 8


def test_a_thread_for_each_request_leaves_nothing_behind():
    for value in range(100, 400):
        on_thread(assign, value)
    gc.collect()
    assert limit() == 399
    assert sum(type(one) is Override for one in gc.get_objects()) < 20


@pytest.mark.slow
def test_a_spawned_child_gets_it():
    on_thread(assign, 64)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(limit) == 64
