"""Who gets which CUDA graph. torch's real callables and containers, over a tree that needs no GPU."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Pause, Task, messages, on_thread
from torch._inductor import cudagraph_trees as trees
from torch.multiprocessing.reductions import StorageWeakRef
from torch_support import TORCH, new_function, tuned

import autopatch
from autopatch.compile import graph_lanes

TREES = []


class Tree:
    """Like a CUDA graph, each function writes every result into the same memory."""

    def __init__(self, device):
        self.graph, self.device, self.references, self.cold_threads = threading.Event(), device, [], set()
        TREES.append(self)

    def add_function(self, model, inputs, *args, **kwargs):
        def replay(inputs):
            assert self.graph is not None, "a replay after the shutdown"
            for output, result in zip(outputs, model(inputs), strict=True):
                output.untyped_storage().copy_(result.untyped_storage())
            return list(outputs)

        outputs = graph_lanes.warm_up_or_record(
            lambda: (self.cold_threads.add(threading.get_ident()), model(inputs))[1]
        )
        self.references += [StorageWeakRef(output.untyped_storage()) for output in outputs]
        return replay, list(outputs)

    def live_cudagraph_pool_storages_in_curr_execution(self):
        return [reference.cdata for reference in self.references]

    def shutdown(self):
        self.graph, self.references = None, []


def graph(model=lambda inputs: [inputs[0] + 1], kind="inference"):
    def get_tree(container, *_):
        container.tree_manager = container.tree_manager or Tree(container.device_index)
        return container.tree_manager

    trees.TreeManagerContainer.get_tree_manager = get_tree
    facts = {"device_index": 0, "is_backward": False, "is_inference": kind == "inference"}
    call = trees.cudagraphify_impl(model, [torch.ones(2)], (), **facts)
    return lambda value: call([torch.full((2,), float(value))])


@pytest.mark.harmless
def test_a_lone_caller_gets_the_graphs_own_memory_and_so_does_each_thread_with_a_graph_of_its_own():
    def twice(function):
        return function(1)[0] is function(2)[0]

    assert twice(graph())
    assert TORCH < (2, 13) or on_thread(twice, graph())


def test_every_callers_answer_lasts_the_first_callers_too():
    function = graph()
    answers = [function(-1), *ThreadPoolExecutor(8).map(function, range(200)), function(200), function(201)]
    assert [answer[0][0] for answer in answers] == list(range(203))


def test_threads_that_come_and_go_add_no_tree_and_one_thread_does_the_shared_cold_work():
    functions = graph(), graph()
    assert [on_thread(functions[value % 2], value)[0][0] for value in range(300)] == list(range(1, 301))
    assert [len(tree.cold_threads) for tree in TREES if tree.graph] == [1]
    assert len(TREES) == 3


def test_copies_keep_their_strides_and_what_they_share():
    def model(inputs):
        base = inputs[0].repeat(3).view(2, 3)
        return [base.t(), base[1], (inputs[0] * 2).expand(4, 2)]

    function = graph(model)
    stock = function(1)
    copies, _ = on_thread(function, 5), on_thread(function, 6)
    assert [(t.stride(), t.storage_offset()) for t in copies] == [(t.stride(), t.storage_offset()) for t in stock]
    copies[1].zero_()
    assert (copies[0].tolist(), copies[2].sum()) == ([[5, 0]] * 3, 80)


def test_a_training_graph_moves_twice_and_then_others_run_without_it(caplog):
    function = graph(kind="forward")
    answers = [on_thread(function, value) for value in range(8)]
    assert ([answer[0][0] for answer in answers], len(TREES)) == (list(range(1, 9)), 3)
    assert ["without CUDA graphs" in message for message in messages(caplog)] == [True]


def test_a_reset_on_any_thread_waits_for_calls_and_keeps_the_pool_for_their_outputs():
    pause = Pause()
    function = graph(lambda inputs: [pause(inputs[0]) + 1])
    call = Task(function, 1)
    with pause:
        reset, pool = (
            Task(trees.reset_cudagraph_trees).run_until("graph_lanes.py:retire_all"),
            weakref.ref(TREES[0].graph),
        )
        assert not reset.done()
    reset.result(), gc.collect()
    assert (TREES[0].graph, call.result()[0][0], pool() is not None) == (None, 2, True)
    call.thread.join()
    del call
    gc.collect()
    assert (pool(), function(2)[0][0]) == (None, 3)


def test_another_threads_compiled_call_does_not_begin_this_threads_next_step():
    function, step = torch.compile(new_function(), backend="eager"), trees.CUDAGraphTreeManager.get_curr_generation
    graph()(1)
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
        tasks.append(Task(late, int).run_until("work.py:until_free"))
        assert not tasks[1].done()
    assert [task.result() for task in tasks] == [None, None]
