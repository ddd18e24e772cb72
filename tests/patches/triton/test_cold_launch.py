"""Triton's autotuner from threads."""

import copy
import functools
import gc
import os
import threading
import weakref

import pytest
import torch
import triton
from support import HELPERS, LONG, TUNER_RACE, Pause, Task, fork, messages, on_thread, restart, together
from torch_support import Backend, Timer, block_size, new_function, tuned

import autopatch

Autotuner = triton.runtime.Autotuner


@pytest.fixture(params=["", "autotune-fast-path"], ids=["fast path", "lock alone"])
def disable(request):
    return request.param


@pytest.mark.parametrize("wait", [60, 0])
@pytest.mark.parametrize("restore", [[], ["x"]])
@pytest.mark.on_stock(TUNER_RACE)
def test_overlapping_tunings_keep_their_own_data(disable, wait, restore):
    restart(AUTOPATCH_AUTOTUNE_WAIT=wait, AUTOPATCH_DISABLE=disable)
    pause = Pause()
    kernel = tuned(lambda x, n, B: pause(x).add_(1), restore_value=restore)
    mine, theirs = torch.tensor(100.0), torch.tensor(7000.0)
    first = Task(kernel.run, mine, 1)
    with pause:
        second = Task(kernel.run, theirs, 2).until_blocked()
    added = 1 if restore else 4
    assert first.result() == 100 + added
    assert second.result() == 7000 + added


@pytest.mark.parametrize("entry", ["warm key", "warmup"])
@pytest.mark.on_stock(TUNER_RACE)
def test_other_calls_do_not_clear_a_tunings_arguments(disable, entry):
    restart(AUTOPATCH_DISABLE=disable, AUTOPATCH_AUTOTUNE_WAIT=0)
    pause = Pause()
    kernel = tuned(lambda x, n, B: pause(B) if n == 2 else B)
    kernel.fn.warmup = kernel.fn.run
    kernel.run(None, 1)
    cold = Task(kernel.run, None, 2)
    with pause:
        (kernel.run if entry == "warm key" else kernel.warmup)(None, 1)
    assert cold.result() == 32


def test_a_key_is_tuned_once_and_tunings_do_not_overlap(disable):
    restart(AUTOPATCH_DISABLE=disable)
    pause = Pause()
    kernel, other = tuned(lambda x, n, B: pause(B)), tuned()
    tasks = [Task(kernel.run, None, 1)]
    with pause:
        tasks += [Task(one.run, None, 1).until_blocked() for one in (kernel, kernel, other)]
        assert kernel.timed == []
        assert other.timed == []
    assert [task.result() for task in tasks] == [32] * 4
    assert len(kernel.timed) == 3


@pytest.mark.on_stock(TUNER_RACE)
def test_tunings_that_interleave_restore_their_own_data():
    def body(x, n, B):
        inside[n].set()
        assert (inside[1] if n == 0 else first_done).wait(LONG)
        return x.add_(1)

    restart(AUTOPATCH_AUTOTUNE_WAIT=0)
    inside, first_done, kernel = (
        (threading.Event(), threading.Event()),
        threading.Event(),
        tuned(body, restore_value=["x"]),
    )
    first = Task(kernel.run, torch.tensor(100.0), 0)
    first.add_done_callback(lambda _: first_done.set())
    assert inside[0].wait(LONG)
    assert on_thread(kernel.run, torch.tensor(7000.0), 1) == 7001
    assert first.result() == 101


@pytest.mark.harmless
def test_a_hook_that_launches_a_key_whose_tuner_waits_for_our_turn():
    restart(AUTOPATCH_AUTOTUNE_WAIT=10_000)
    pause, inner = Pause(), tuned()
    outer = Task(tuned(lambda x, n, B: pause() or inner.run(None, 1)).run, None, 1)
    with pause:
        other = Task(inner.run, None, 1).until_blocked()
    assert outer.result() == 32
    assert other.result() == 32


@pytest.mark.harmless
def test_warmups_overlap_each_other_and_a_tuning():
    restart(AUTOPATCH_AUTOTUNE_WAIT=10_000)
    pause, meeting, kernel = Pause(), threading.Barrier(2, timeout=LONG), tuned(blocks=[16])
    kernel.fn.warmup = lambda *args, **kwargs: meeting.wait()
    tuning = Task(tuned(lambda x, n, B: pause(B)).run, None, 1)
    with pause:
        assert sorted(together(2, lambda _: kernel.warmup(None, 1))) == [[0], [1]]
    assert tuning.result() == 32


@pytest.mark.harmless
def test_an_owner_whose_method_is_a_hook_is_freed():
    class Layer:
        def prepare(self, arguments):
            pass

    (layer := Layer()).kernel = tuned()
    for config in layer.kernel.configs:
        config.pre_hook = layer.prepare
    assert [layer.kernel.run(None, 1) for _ in range(2)] == [32, 32]
    reference = weakref.ref(layer)
    del layer, config
    gc.collect()
    assert reference() is None


def by_size(function=block_size):
    """Tuned already: n is its best block size."""
    timer = Timer()
    kernel = tuned(function, timer=timer)
    for timer.favourite in (16, 32, 64):
        kernel.run(None, timer.favourite)
    return kernel


@pytest.mark.harmless
@pytest.mark.parametrize("helper", HELPERS)
def test_best_config_is_that_of_a_helper_that_we_waited_for(disable, helper):
    restart(AUTOPATCH_DISABLE=disable)
    hand_over, kernel = HELPERS[helper](), by_size()
    assert not hasattr(tuned(), "best_config")
    for mine, theirs in ((16, 64), (32, 16)):
        kernel.run(None, mine)
        hand_over(lambda theirs=theirs: kernel.run(None, theirs))
        assert kernel.best_config.kwargs == {"B": theirs}


def test_threads_that_race_read_their_own_best_config(disable):
    def launch_and_read(n):
        kernel.run(n == 16, n)
        first = kernel.best_config.kwargs["B"]
        kernel.run(None, n)
        both_have_launched.wait()
        return first, kernel.best_config.kwargs["B"]

    restart(AUTOPATCH_DISABLE=disable)
    pause, both_have_launched = Pause(), threading.Barrier(2, timeout=LONG)
    kernel = by_size(lambda x, n, B: x and pause())
    slow = Task(launch_and_read, 16)
    with pause:
        quick = Task(launch_and_read, 64).until_blocked()
    assert slow.result() == (16, 16)
    assert quick.result() == (64, 64)


def test_an_exception_frees_the_lock_and_the_arguments():
    kernel, x = tuned(lambda x, n, B: B // n), torch.ones(1)
    with pytest.raises(ZeroDivisionError):
        kernel.run(x, 0)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    assert on_thread(tuned().run, None, 1) == 32


@pytest.mark.harmless
def test_a_fork_during_another_threads_tuning_can_tune():
    restart(AUTOPATCH_AUTOTUNE_WAIT=10_000)
    pause, parent = Pause(), os.getpid()
    kernel = tuned(lambda x, n, B: pause(B) if os.getpid() == parent else B)
    task = Task(kernel.run, None, 1)
    with pause:
        assert fork(kernel.run, None, 1)() == 32
    assert task.result() == 32


def test_kernels_that_wait_for_each_other_go_on_after_the_wait(caplog):
    restart(AUTOPATCH_AUTOTUNE_WAIT=0.05)
    meeting = threading.Barrier(2, timeout=LONG)
    kernel = tuned(lambda x, n, B: (meeting.wait(), B)[1])
    assert together(2, lambda index: kernel.run(None, index)) == [32, 32]
    assert ["AUTOPATCH_AUTOTUNE_WAIT" in message for message in messages(caplog)] == [True]


@pytest.mark.harmless
def test_a_hook_that_compiles_against_a_compile_that_tunes():
    restart(AUTOPATCH_AUTOTUNE_WAIT=10_000)
    in_tuning, in_compile = threading.Event(), threading.Event()
    hook = torch.compile(new_function(), backend="eager")

    def compiling_kernel(x, n, B):
        in_tuning.set()
        assert in_compile.wait(LONG)
        return hook(torch.ones(1))

    tuning = Task(tuned(compiling_kernel).run, None, 1)
    assert in_tuning.wait(LONG)
    backend = Backend(lambda: (in_compile.set(), tuned().run(None, 1))[1])
    assert on_thread(torch.compile(new_function(), backend=backend), torch.ones(1)) == 2
    assert tuning.result() == 2
    assert backend.seen == [32]


def test_dynamo_compiles_nothing_under_the_tuning_lock():
    kernel, backend = tuned(lambda x, n, B: x + B), Backend()
    launch = torch.compiler.disable(lambda x: kernel.run(x, 1), recursive=False)
    assert torch.compile(lambda x: launch(x), backend=backend)(torch.ones(1)) == 33
    assert backend.graphs == []


def wrap_run(calls):
    inner = Autotuner.run

    @functools.wraps(inner)
    def run(self, *args, **kwargs):
        calls.append(args)
        return inner(self, *args, **kwargs)

    Autotuner.run = run


@pytest.mark.parametrize("theirs_first", [True, False])
@pytest.mark.on_stock(TUNER_RACE)
def test_another_librarys_wrapper_sees_every_launch(theirs_first):
    calls = []
    autopatch.uninstall()
    for step in (functools.partial(wrap_run, calls), autopatch.install)[:: 1 if theirs_first else -1]:
        step()
    pause = Pause()
    kernel = tuned(lambda x, n, B: pause(B))
    first = Task(kernel.run, None, 1)
    with pause:
        second = Task(kernel.run, None, 2).until_blocked()
    assert first.result() == 32
    assert second.result() == 32
    assert kernel.run(None, 1) == 32
    autopatch.uninstall()
    assert kernel.run(None, 1) == 32
    assert kernel.run(None, 3) == 32
    assert len(calls) == 5


@pytest.mark.harmless
def test_a_tuner_can_be_copied_and_is_freed():
    kernel = tuned()
    kernel.run(None, 1)
    assert copy.deepcopy(kernel).run(None, 1) == 32
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None


@pytest.mark.fresh(TRITON_INTERPRET=1)
@pytest.mark.on_stock(TUNER_RACE)
def test_a_real_kernel_through_heuristics_with_restore_value():
    import sample_kernels
    from triton.runtime.interpreter import GridExecutor

    def launch_alone(*args, interpret=GridExecutor.__call__, **kwargs):
        """Triton's interpreter patches `tl` for the whole process, so it can run only one kernel at a time."""
        with device:
            return interpret(*args, **kwargs)

    device, GridExecutor.__call__ = threading.Lock(), launch_alone
    pause = Pause()
    stepped = triton.heuristics({"STEP": lambda arguments: pause(1)})(sample_kernels.bump)
    configs = [triton.Config({"B": block}) for block in (16, 32)]
    kernel = triton.autotune(configs, key=["n"], restore_value=["x"], do_bench=Timer())(stepped)
    mine, theirs = torch.full((8,), 100.0), torch.full((4,), 7000.0)
    first = Task(kernel[(1,)], mine, 8)
    with pause:
        second = Task(kernel[(1,)], theirs, 4).until_blocked()
    first.result(), second.result()
    assert mine.tolist() == [101] * 8
    assert theirs.tolist() == [7001] * 4
