"""What `triton.testing.do_bench` does when tunings and compiles crowd together."""

import pytest
import triton
from support import Pause, Task, restart
from torch_support import tuned

import autopatch
from autopatch.patches.triton import timing


def benched(during=int):
    """A kernel that is timed by Triton's do_bench."""
    kernel = tuned(lambda x, n, B: during())
    kernel._do_bench = lambda call, quantiles: triton.testing.do_bench(call, quantiles=quantiles)
    return kernel


def note_budgets():
    def do_bench(fn, warmup=25, rep=100, quantiles=None):
        fn()
        budgets.append((warmup, rep))
        return [1.0] * 3

    autopatch.uninstall()
    budgets, triton.testing.do_bench = [], do_bench
    restart()
    return budgets


@pytest.mark.harmless
def test_a_lone_tuning_and_a_direct_call_get_their_whole_time():
    budgets = note_budgets()
    benched().run(None, 1), triton.testing.do_bench(int, 1, rep=2)
    assert budgets == [(25, 100)] * 3 + [(1, 2)]


def test_tunings_that_wait_for_each_other_share_the_time():
    budgets, pause = note_budgets(), Pause()
    tasks = [Task(benched(pause).run, None, 1)]
    with pause:
        tasks += [Task(benched().run, None, 1).until_blocked() for _ in range(3)]
    assert ([task.result() for task in tasks], budgets) == ([None, 0, 0, 0], [(25, 100)] + [(6.25, 25)] * 11)


@pytest.mark.parametrize("patience", [10_000, pytest.param(0.01, marks=pytest.mark.harmless)])
def test_a_timing_waits_for_our_compiles_but_not_for_long(patience):
    budgets, pause, timing.LONGEST_WAIT = note_budgets(), Pause(), patience
    Task(timing.run_compiles, pause)
    with pause:
        task = Task(benched().run, None, 1).until_blocked()
        if patience < 1:
            task.result()
        assert len(budgets) == (0 if patience > 1 else 3)
    assert (task.result(), len(budgets)) == (0, 3)
