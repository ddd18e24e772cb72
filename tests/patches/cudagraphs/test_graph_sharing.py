"""Who gets which CUDA graph. torch's real callables and containers, over a tree that needs no GPU."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Pause, Task, is_blocked, messages, on_thread, wait_until
from torch._inductor import cudagraph_trees as trees
from torch_support import TREES, new_function, stub_graph, tuned

import autopatch
from autopatch.core import locks
from autopatch.patches.cudagraphs import pools


@pytest.mark.harmless
def test_the_main_thread_gets_the_graphs_own_memory_while_it_is_the_only_caller():
    function = stub_graph()
    assert function(1)[0] is function(2)[0]


def test_a_lone_workers_answers_last_and_the_main_threads_other_graph_stays_uncopied():
    function, mine, pool = stub_graph(), stub_graph(), ThreadPoolExecutor(1)
    before = mine(0)[0]
    answers = [pool.submit(function, value).result() for value in range(5)]
    assert ([answer[0][0] for answer in answers], mine(1)[0] is before) == ([1, 2, 3, 4, 5], True)


def test_every_callers_answer_lasts_the_first_callers_too():
    function = stub_graph()
    answers = [function(-1), *ThreadPoolExecutor(8).map(function, range(200)), function(200), function(201)]
    assert [answer[0][0] for answer in answers] == list(range(203))


def test_threads_that_come_and_go_add_no_tree_and_one_thread_does_the_shared_cold_work():
    functions = stub_graph(), stub_graph()
    assert [on_thread(functions[value % 2], value)[0][0] for value in range(300)] == list(range(1, 301))
    assert [len(tree.cold_threads) for tree in TREES if tree.graph] == [1]
    assert len(TREES) == 1


def test_copies_keep_their_strides_and_what_they_share():
    def model(inputs):
        base = inputs[0].repeat(3).view(2, 3)
        return [base.t(), base[1], (inputs[0] * 2).expand(4, 2)]

    function = stub_graph(model)
    stock = function(1)
    copies, _ = on_thread(function, 5), on_thread(function, 6)
    assert [(t.stride(), t.storage_offset()) for t in copies] == [(t.stride(), t.storage_offset()) for t in stock]
    copies[1].zero_()
    assert (copies[0].tolist(), copies[2].sum()) == ([[5, 0]] * 3, 80)


def test_a_training_graph_moves_twice_and_then_others_run_without_it(caplog):
    function = stub_graph(kind="forward")
    answers = [on_thread(function, value) for value in range(8)]
    assert ([answer[0][0] for answer in answers], len(TREES)) == (list(range(1, 9)), 3)
    assert ["without CUDA graphs" in message for message in messages(caplog)] == [True]


def test_a_reset_waits_for_no_call_and_keeps_the_memory_for_its_outputs():
    pause = Pause()
    function = stub_graph(lambda inputs: [pause(inputs[0]) + 1], kind="forward")
    call = Task(function, 1)
    with pause:
        on_thread(trees.reset_cudagraph_trees)
        pool = weakref.ref(TREES[0].graph)
    call.result(), gc.collect()
    assert (TREES[0].graph, call.result()[0][0], pool() is not None) == (None, 2, True)
    call.thread.join()
    del call
    gc.collect()
    assert (pool(), function(2)[0][0]) == (None, 3)


def call_during_a_reset(function, value):
    """Another thread's reset has shut the first tree down, and stalls there until the call returns."""
    pause, shutdown = Pause(), TREES[0].shutdown
    TREES[0].shutdown = lambda: (shutdown(), pause())
    reset = Task(trees.reset_cudagraph_trees)
    with pause:
        answer = function(value)
    reset.result()
    return answer


@pytest.mark.on_stock("the pause was never reached")
def test_a_call_during_another_threads_reset_waits_for_nothing_and_is_right():
    function = stub_graph(kind="forward")
    function(1)
    during = call_during_a_reset(function, 2)[0][0]
    assert (during, function(3)[0][0], len(TREES)) == (3, 4, 2)


@pytest.mark.on_stock("the pause was never reached")
def test_a_shared_call_gives_up_on_a_stalled_reset_and_names_it(monkeypatch, caplog):
    monkeypatch.setattr(locks, "SHORT_WAIT", 0.1)
    function = stub_graph()
    function.share()
    during = call_during_a_reset(function, 2)[0][0]
    assert during == 3
    assert ["for another thread's reset" in message for message in messages(caplog)] == [True]


def test_a_reset_inside_a_call_takes_effect_after_it():
    def model(inputs):
        if inputs[0][0] == 1:
            trees.reset_cudagraph_trees()
        were_alive.append(TREES[0].graph is not None)
        return [inputs[0] + 1]

    were_alive, function = [], stub_graph(model)
    answers = [function(value)[0][0].item() for value in (0, 1)]
    assert (answers, were_alive, TREES[0].graph) == ([1, 2], [True, True], None)


@pytest.mark.parametrize("outer_is_shared", [False, True])
@pytest.mark.parametrize("inner_kind", ["inference", "forward"])
def test_a_graph_within_a_graphs_warm_up_is_not_recorded_by_itself(outer_is_shared, inner_kind):
    inner = stub_graph(kind=inner_kind)
    outer = stub_graph(lambda inputs: inner(inputs[0][0]))
    answer = on_thread(outer, 1) if outer_is_shared else outer(1)
    assert (answer[0][0], [len(tree.references) for tree in TREES]) == (2, [1])


def test_a_thread_that_comes_just_before_the_main_threads_call_gets_it_a_lasting_answer(monkeypatch):
    def call_after_a_worker(*args):
        on_thread(function, 5)
        return call(*args)

    function, call = stub_graph(), pools.Pool.call
    function(0)
    monkeypatch.setattr(pools.Pool, "call", call_after_a_worker)
    answers = [function(value) for value in (1, 2)]
    assert ([answer[0][0] for answer in answers], sum(bool(tree.graph) for tree in TREES)) == ([2, 3], 1)


@pytest.mark.parametrize("is_cold", [True, False])
@pytest.mark.harmless
def test_a_warm_call_does_not_wait_for_another_graphs_slow_call(is_cold):
    pause = Pause()
    slow, warm = stub_graph(lambda inputs: [(pause if inputs[0][0] else lambda x: x)(inputs[0]) + 1]), stub_graph()
    on_thread(warm, 0), is_cold or on_thread(slow, 0)
    call = Task(slow, 1)
    with pause:
        assert Task(warm, 5).result(10)[0][0] == 6
    assert call.result()[0][0] == 2


@pytest.mark.on_stock("the awaited state never came")
def test_ctrl_c_during_a_shared_warm_up_leaves_the_graph_usable():
    def model(inputs):
        if inputs[0][0] == 1:
            wait_until(lambda: is_blocked(threading.main_thread()))  # or the signal would not wake it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            pause()
        return [inputs[0] + 1]

    pause, function = Pause(), stub_graph(model)
    on_thread(shared := stub_graph(), 0), shared(0)
    with pytest.raises(KeyboardInterrupt):
        function(1)
    with pause:
        answers = [on_thread(function, value) for value in (2, 3)]
    assert [answer[0][0] for answer in answers] == [3, 4]


@pytest.mark.parametrize("after_a_reset", [False, True])
def test_another_threads_compiled_call_does_not_begin_this_threads_next_step(after_a_reset):
    function, step = torch.compile(new_function(), backend="eager"), trees.CUDAGraphTreeManager.get_curr_generation
    stub_graph()(1)
    if after_a_reset:
        torch.compiler.reset()
    steps = [step(), (on_thread(function, torch.ones(1)), step())[1], (function(torch.ones(1)), step())[1]]
    assert steps[0] == steps[1] != steps[2]


def captures_nothing():
    autopatch.uninstall()
    torch.cuda.graph.__enter__ = lambda self: None
    torch.cuda.graph.__exit__ = lambda self, *exception: None
    autopatch.install()


@pytest.mark.parametrize("first", ["capture", "tuning"])
def test_a_capture_and_a_tuning_wait_for_each_other(first):
    def capture(during):
        with object.__new__(torch.cuda.graph):
            during()

    def tuning(during):
        tuned(lambda x, n, B: during()).run(None, 1)

    pause = Pause()
    captures_nothing()
    early, late = (capture, tuning)[:: 1 if first == "capture" else -1]
    tasks = [Task(early, pause)]
    with pause:
        tasks.append(Task(late, int).until_blocked())
        assert not tasks[1].done()
    assert [task.result() for task in tasks] == [None, None]
