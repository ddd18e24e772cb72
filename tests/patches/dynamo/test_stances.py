"""`with set_stance(...)` and `error_on_graph_break` on a worker."""

import functools
import linecache
import sys

import pytest
import torch
from support import LONG, Pause, Task, fork, on_thread
from torch.compiler import set_stance
from torch_support import TORCH, Backend, backward_on_autograds_thread, new_function


def compiles():
    torch.compile(new_function(), backend=(backend := Backend()))(torch.ones(1))
    return bool(backend.graphs)


def eagerly(step):
    with set_stance("force_eager"):
        return step()


def test_a_workers_block_covers_it_and_what_it_starts_and_nobody_else():
    pause = Pause()
    task = Task(eagerly, lambda: (pause(), compiles(), on_thread(compiles))[1:])
    with pause:
        assert compiles()
        assert on_thread(compiles)
    assert task.result() == (False, False)
    assert compiles()


@pytest.mark.parametrize("stop", ["before __enter__", "inside"])
def test_blocks_that_overlap_leave_nothing_behind(stop):
    def request(pause):
        block = set_stance("force_eager")
        pause() if stop == "before __enter__" else None
        with block:
            pause()

    first, second = Pause(), Pause()
    early = Task(request, first)
    with first:
        late = Task(request, second)
        with second, set_stance("fail_on_recompile"):
            first.released.set(), early.result()
            second.released.set(), late.result()
    assert compiles()
    assert type(torch._dynamo.eval_frame._stance).__name__ == "DynamoStance"


@pytest.mark.on_stock("invalid torch.compile stance")
def test_a_call_survives_a_block_that_ends_while_it_reads_the_stance():
    def stop_after_the_first_comparison(frame, event, _):
        if frame.f_code.co_name == "_callback_from_stance" and "torch" in frame.f_code.co_filename:
            if event == "line" and '== "eager_then_compile"' in linecache.getline(
                frame.f_code.co_filename, frame.f_lineno
            ):
                pause()
            return stop_after_the_first_comparison

    def start_a_call():
        task = Task(lambda: (sys.settrace(stop_after_the_first_comparison), function(torch.ones(1)))[1])
        assert pause.reached.wait(LONG)
        return task

    pause, function = Pause(), torch.compile(new_function(), backend="eager")
    call = on_thread(eagerly, start_a_call)
    pause.released.set()
    assert call.result() == 2


@pytest.mark.harmless
def test_a_workers_block_reaches_autograds_own_threads():
    seen = set()
    backward = functools.partial(
        backward_on_autograds_thread, lambda: seen.add(torch._dynamo.eval_frame._stance.stance)
    )
    on_thread(eagerly, backward)
    assert seen == {"force_eager"}


@pytest.mark.skipif(TORCH < (2, 9), reason="a newer feature")
def test_a_workers_error_on_graph_break_fails_only_its_own_compiles():
    def breaks():
        return torch.compile(lambda x: (torch._dynamo.graph_break(), x + 1)[1], backend="eager")(torch.ones(1))

    def strictly():
        with torch._dynamo.error_on_graph_break(True):
            pause()
            torch._dynamo.reset()
            return Task(breaks).exception()

    pause = Pause()
    task = Task(strictly)
    with pause:
        assert on_thread(breaks) == 2
    assert type(task.result()) is torch._dynamo.exc.Unsupported
    assert not torch._dynamo.utils._get_error_on_graph_break()


@pytest.mark.harmless
@pytest.mark.slow
def test_a_fork_does_not_hang_while_threads_that_were_in_a_block_end():
    """On Python 3.10 it can, if they leave an object in torch's thread-local storage."""

    def churn():
        while not done:
            eagerly(lambda: on_thread(lambda: torch._dynamo.eval_frame._stance.stance))

    done, stashed, stash = [], [], torch._C._stash_obj_in_tls
    torch._C._stash_obj_in_tls = lambda name, value: (stashed.append(name), stash(name, value))
    tasks = [Task(churn) for _ in range(8)]
    forks = [fork(int)() for _ in range(30)]
    done.append(True)
    assert forks == [0] * 30
    assert [task.result() for task in tasks] == [None] * 8
    assert stashed == []
