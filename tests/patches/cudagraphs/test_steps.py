"""Whose calls and marks end a thread's step: torch's real tree manager, on a simulated device."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from simulated_device import OVERWRITTEN, counts, graphed, part_of_a_step, trees
from support import HELPERS, on_thread
from torch_support import new_function

mark = torch.compiler.cudagraph_mark_step_begin


@pytest.mark.on_stock(OVERWRITTEN)
@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("intrusion", ["a compiled call", "a graph", "a mark"])
def test_another_thread_does_not_end_this_threads_step(helper, intrusion):
    plain, other = torch.compile(new_function(), backend="eager"), graphed()
    intrude = {
        "a compiled call": lambda: plain(torch.ones(1)),
        "a graph": lambda: other(0),
        "a mark": mark,
    }[intrusion]
    first, second, hand_over = graphed(), part_of_a_step(lambda x: 2 * x), HELPERS[helper]()
    for value in range(5):
        if intrusion == "a mark":
            mark()
        hidden = first(value)
        hand_over(intrude)
        assert (second(hidden)[0], hidden[0]) == (2 * value + 2, value + 1)


@pytest.mark.harmless
@pytest.mark.parametrize("marker", ["the worker", "the main thread"])
def test_a_mark_joins_a_workers_calls_into_one_step(marker):
    def step(value):
        if marker == "the worker":
            mark()
        return second(first(value))[0].item()

    first, second, pool = graphed(kind="forward"), graphed(lambda x: 2 * x, "forward"), ThreadPoolExecutor(1)
    for value in range(6):
        if marker == "the main thread":
            mark()
        assert pool.submit(step, value).result() == 2 * value + 2
    assert counts["record"] == 2


@pytest.mark.harmless
@pytest.mark.parametrize("warm_up", ["a step", "a mark alone"])
@pytest.mark.parametrize("marker", ["the worker", "the main thread"])
def test_marks_end_a_workers_steps_after_a_warm_up_on_the_main_thread(marker, warm_up):
    def step(value, keep):
        if marker == "the worker":
            mark()
        output = model(value)  # no backward pass follows, so only a mark ends the step
        kept[:] = [output] * keep
        return output[0].item()

    model, pool, kept = graphed(kind="forward"), ThreadPoolExecutor(1), []
    mark()
    if warm_up == "a step":
        model(0)
    for value in range(20):
        if marker == "the main thread":
            mark()
        assert pool.submit(step, value, keep=value > 2).result() == value + 1
    assert counts["record"] == 1


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("past", "marker"),
    [
        *product(["nothing", "a warm-up", "training"], ["a dispatcher", "a main thread that calls graphs"]),
        ("a mark of its own", "a dispatcher"),
    ],
)
def test_a_worker_whose_steps_only_other_threads_marks_can_end_comes_to_follow_them(past, marker):
    def warm_up():
        if past == "a mark of its own":
            mark()
        for _ in range(3 if past != "nothing" else 0):
            backward(model(0)) if past == "training" else model(0).sum()

    def step(value):
        kept[:] = [model(value)]
        return kept[0][0].item()

    model, backward, other = graphed(kind="forward"), part_of_a_step(torch.neg, "backward"), graphed()
    worker, dispatcher, kept, slow_calls = ThreadPoolExecutor(1), ThreadPoolExecutor(1), [], []
    worker.submit(warm_up).result()
    for value in range(26):
        if marker == "a dispatcher":
            dispatcher.submit(mark).result()
        else:
            mark(), other(0)
        assert worker.submit(step, value).result() == value + 1
        slow_calls.append(counts["record"] + counts["without a graph"])
    assert slow_calls[-20] == slow_calls[-1]


@pytest.mark.on_stock(OVERWRITTEN)
def test_a_long_step_that_a_worker_has_marked_is_recorded_whole_while_another_thread_marks_steps():
    def step(layers):
        mark()
        hidden = [0]
        for layer in layers:
            hidden.append(layer(hidden[-1]))
            on_thread(mark)
        return [output[0].item() for output in hidden[1:]]

    assert on_thread(step, [graphed(kind="forward")] * 24) == list(range(1, 25))


@pytest.mark.harmless
@pytest.mark.parametrize("caller", [lambda function: function(), on_thread], ids=["the main thread", "a worker"])
def test_another_threads_mark_joins_the_calls_of_a_thread_that_sets_none(caller):
    def steps():
        for value in range(6):
            on_thread(mark)
            first, second = model(value), model(value + 10)
            assert (first[0], second[0]) == (value + 1, value + 11)

    model = graphed()
    caller(steps)


@pytest.mark.harmless
def test_a_reset_on_another_thread_ends_a_workers_marking():
    def mark_once():
        mark()
        return graphed()(0).sum()

    model, pool = graphed(), ThreadPoolExecutor(1)
    pool.submit(mark_once).result()
    graphed()(0), trees.reset_cudagraph_trees()
    pool.submit(lambda: [model(value).sum() for value in range(6)]).result()
    assert pool.submit(lambda: trees.get_container(0).tree_manager.user_invoked_mark_step()).result() is False
