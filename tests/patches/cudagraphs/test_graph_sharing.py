"""`mode="reduce-overhead"` from many threads: torch's real tree manager, on a simulated device."""

import gc
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import simulated_device as device
import torch
from sample_ops import REQUEST
from simulated_device import OVERWRITTEN, counts, graphed, part_of_a_step, trees
from support import LONG, Pause, Task, messages, on_thread, python, restart, result_once_gone, together
from torch._inductor import compile_fx
from torch_support import TORCH, backward_on_autograds_thread

can_move = pytest.mark.skipif(TORCH < (2, 13), reason="older releases cannot move an output, so workers get copies")


def values(outputs):
    return [output[0].item() for output in outputs]


def on_new_thread(function, *args):
    return result_once_gone(Task(function, *args))


def live_graphs():
    for _ in range(3):  # free-threaded Python frees an idle thread's objects one link for each collection
        gc.collect()
    return sum(type(value) is trees.CUDAGraphNode for value in gc.get_objects())


@pytest.mark.on_stock(OVERWRITTEN)
@pytest.mark.parametrize("workers", [1, 4])
def test_a_pool_tasks_answer_is_never_overwritten(workers):
    model = graphed()
    assert values(list(ThreadPoolExecutor(workers).map(model, range(40)))) == list(range(1, 41))
    assert counts["replay"] >= 40 - workers


@can_move
def test_a_pool_tasks_answer_leaves_the_graphs_memory_before_its_future_resolves():
    def serve(value):
        addresses.append((output := model(value)).data_ptr())
        return {"answer": output[1:]}

    model, pool, addresses = graphed(), ThreadPoolExecutor(1), []
    for _ in range(3):
        pool.submit(lambda: model(0).sum()).result()
    answer = pool.submit(serve, 5).result()["answer"]
    assert answer.untyped_storage().data_ptr() != addresses[0]
    assert answer.item() == 6


@pytest.mark.on_stock(OVERWRITTEN)
def test_another_workers_output_is_moved_if_it_is_in_use_at_the_next_step():
    model = graphed()
    assert values(on_thread(lambda: [model(value) for value in range(40)])) == list(range(1, 41))


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
def test_an_output_that_keeps_outliving_its_step_is_moved_before_anyone_has_its_address():
    def serve():
        kept = [model(value) for value in range(3)]
        before = counts["synchronize"]
        for value in range(50):
            address = kept[-1].data_ptr()
            kept.append(model(value))
            assert kept[-2].data_ptr() == address
        assert counts["synchronize"] == before
        assert values(kept) == [1, 2, 3, *range(1, 51)]
        kept.clear()
        return {model(value).data_ptr() for value in range(80)}, {model(value).data_ptr() for value in range(9)}

    model = graphed()
    _, once_nobody_keeps_it = on_thread(serve)
    assert once_nobody_keeps_it == {device._memory[0].data_ptr()}


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
def test_a_kept_output_of_a_steps_first_graph_does_not_synchronize_each_step():
    """As the loss of a training loop, which is still referenced when the next step begins."""

    def step(value):
        loss = forward(value)
        backward(value)
        return loss

    def train():
        losses = [step(value) for value in range(4)]
        before = counts["synchronize"]
        losses += [step(value) for value in range(4, 30)]
        assert counts["synchronize"] == before
        return losses

    forward, backward = graphed(kind="forward"), part_of_a_step(torch.neg, "backward")
    assert values(on_thread(train)) == list(range(1, 31))
    assert counts["record"] == 2


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
def test_a_kept_output_that_a_later_graph_reads_costs_one_more_recording():
    def step(value):
        hidden = first(value)
        assert second(hidden)[0] == 2 * value + 2
        return hidden

    first, second = graphed(), part_of_a_step(lambda x: 2 * x)
    assert values(on_thread(lambda: [step(value) for value in range(20)])) == list(range(1, 21))
    assert counts["record"] == 3


@can_move
@pytest.mark.harmless
def test_nothing_is_copied_between_the_graphs_of_a_step_or_if_the_output_is_dropped():
    def step(value):
        hidden = first(value)
        output = second(hidden)
        return {hidden.data_ptr(), output.data_ptr()}, output[0].item()

    first, second, pool = graphed(), part_of_a_step(lambda x: 2 * x), ThreadPoolExecutor(1)
    results = [pool.submit(step, value).result() for value in range(6)]
    assert [value for _, value in results] == [2, 4, 6, 8, 10, 12]
    assert results[-1][0] == {buffer.data_ptr() for buffer in device._memory[::2]}


@pytest.mark.harmless
def test_the_main_thread_gets_the_graphs_own_memory_as_on_stock():
    model = graphed()
    for _ in range(3):
        model(0)
    kept = model(1)
    assert model(7).data_ptr() == kept.data_ptr()
    assert kept[0] == 8


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
@pytest.mark.parametrize("answer", ["a gradient", "a gradient, after an optimizer", "an output with no backward pass"])
def test_a_training_tasks_answer_is_never_overwritten(answer):
    def step(value):
        torch.compiler.cudagraph_mark_step_begin()
        output = forward(value)
        result = backward(output) if "gradient" in answer else output
        if "optimizer" in answer:
            optimizer(0)
        return {"tensors": [result]}

    forward, backward, optimizer = graphed(kind="forward"), part_of_a_step(torch.clone, "backward"), graphed()
    answers = list(ThreadPoolExecutor(1).map(step, range(10)))
    assert values(one["tensors"][0] for one in answers) == list(range(1, 11))


@pytest.mark.harmless
def test_a_backward_pass_elsewhere_finds_a_tasks_answer_at_its_recorded_address():
    forward, pool = graphed(kind="forward"), ThreadPoolExecutor(1)
    backward = device.cudagraphify(device.negate, "backward", static=[0])
    for value in range(10):
        assert backward(pool.submit(forward, value).result())[0] == -value - 1
    assert counts["record"] == 2


@pytest.mark.harmless
@pytest.mark.parametrize("kind", ["inference", "forward"])
def test_an_answer_may_contain_itself(kind):
    model, pool, tree = graphed(kind=kind), ThreadPoolExecutor(1), {"children": []}
    tree["children"].append({"parent": tree})
    assert pool.submit(lambda: (model(0), tree)).result()[1] is tree


@pytest.mark.on_stock(OVERWRITTEN)
def test_a_worker_keeps_its_answers_with_cudagraph_threads_disabled():
    restart(AUTOPATCH_DISABLE="cudagraph-threads")
    model = graphed()
    for _ in range(3):
        model(0)
    assert values(list(ThreadPoolExecutor(1).map(model, range(8)))) == list(range(1, 9))


@pytest.mark.on_stock(OVERWRITTEN)
def test_threads_share_a_graph_that_was_asked_for_once():
    """As by `backend="cudagraphs"`, which goes to the trees itself."""

    def serve(value):
        torch.compiler.cudagraph_mark_step_begin()
        return graph([torch.full((2,), float(value))])[0]

    device.install()
    facts = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None]}
    graph, pool = trees.cudagraphify_impl(device.negate, [torch.ones(2)], (), **facts), ThreadPoolExecutor(1)
    mine = [serve(1) for _ in range(3)][-1]
    theirs = list(pool.map(serve, range(2, 6)))
    assert values([mine, *theirs]) == [-1, -2, -3, -4, -5]


def test_a_new_thread_for_each_request_replays():
    model = graphed()
    assert values([on_new_thread(model, value) for value in range(20)]) == list(range(1, 21))
    assert counts["record"] == 1
    assert counts["replay"] == 19


def test_a_thread_runs_the_code_outside_a_capture_before_it_records_anothers_warm_up():
    def needs_set_up(x):
        if counts["replay"] == 0:
            assert hasattr(state, "handle") or not device.is_capturing()
        state.handle = True
        return x + 1

    state, model = threading.local(), graphed(needs_set_up)
    assert values([on_new_thread(model, value) for value in range(3)]) == [1, 2, 3]
    assert counts["record"] == 1


@pytest.mark.harmless
def test_that_extra_run_spoils_no_input():
    def compiled_code(inputs):
        x = inputs.pop()
        assert x.stride() == (8, 1)
        if device.is_capturing():
            return device.record(lambda x: x + 1, x)
        return [x.add_(1).clone()]  # as inductor reuses the buffer that an earlier partition has made

    graph = device.cudagraphify(compiled_code, "inference")
    assert [on_new_thread(lambda: graph(torch.zeros(4, 8)[:, :4]).mean()) for _ in range(2)] == [1, 1]


@pytest.mark.harmless
def test_a_graph_that_updates_a_cache_is_not_run_an_extra_time():
    def compiled_code(inputs):
        return [inputs.pop().add_(1).clone()]

    cache, graph = torch.zeros(2), device.cudagraphify(compiled_code, "inference", static=[0], mutated=[0])
    assert [on_new_thread(lambda: graph(cache).mean()) for _ in range(3)] == [1, 2, 3]


@pytest.mark.harmless
def test_an_ended_threads_gradients_are_not_overwritten_by_the_next_thread():
    forward, backward = graphed(kind="forward"), part_of_a_step(lambda x: 2 * x, "backward")
    gradients = [on_new_thread(lambda value=value: backward(forward(value))) for value in range(4)]
    assert values(gradients) == [2, 4, 6, 8]


@pytest.mark.harmless
def test_a_backward_pass_that_an_ended_thread_never_ran_does_not_hold_up_the_next_threads_steps():
    def serve():
        for value in range(3):
            model(value)
        for value in range(20):
            output = model(value)
        return output[0].item()

    forward, model = graphed(kind="forward"), graphed()
    on_new_thread(lambda: forward(0).sum())
    assert on_new_thread(serve) == 20
    assert counts["record"] == 1


@pytest.mark.harmless
def test_recordings_do_not_pile_up_when_each_thread_brings_its_own_weights():
    def job(weights):
        return [(torch.compiler.cudagraph_mark_step_begin(), graph(weights)[0].item())[1] for _ in range(3)]

    graph = device.cudagraphify(device.negate, "inference", static=[0])
    models = [torch.full((2,), float(value)) for value in range(40)]
    assert [on_new_thread(job, weights) for weights in models] == [[-value] * 3 for value in range(40)]
    assert live_graphs() == 0


@pytest.mark.harmless
def test_recordings_do_not_pile_up_when_requests_bring_new_sizes():
    graph = device.cudagraphify(device.negate, "inference")
    for size in [*range(40)] * 2:
        assert on_new_thread(lambda size=size: graph(1, size)[0].item()) == -1
    assert live_graphs() == 0


@pytest.mark.harmless
def test_a_reset_frees_the_graphs_of_ended_threads():
    model = graphed()  # inductor's generated module can survive a reset, and with it the graph
    for _ in range(3):
        on_new_thread(lambda: model(0).sum())
    torch.compiler.reset(), trees.reset_cudagraph_trees()
    assert live_graphs() == 0


@pytest.mark.harmless
def test_a_model_that_is_trained_only_in_some_steps_is_neither_recorded_again_nor_synchronized():
    def train():
        costs = []
        for step in range(40):
            fake = generator(step)
            critics_backward(critic(step))
            if step % 5 == 4:
                generators_backward(fake)
            costs.append(counts["record"] + counts["synchronize"])
        return costs

    generator, critic = graphed(kind="forward"), graphed(kind="forward")
    generators_backward, critics_backward = (device.cudagraphify(device.negate, "backward", [0]) for _ in range(2))
    costs = on_thread(train)
    assert costs[19] == costs[-1]


@pytest.mark.on_stock(OVERWRITTEN)
def test_a_warm_up_with_gradients_enabled_does_not_stop_later_answers_from_moving():
    def serve(value):
        torch.compiler.cudagraph_mark_step_begin()
        return model(value)

    model, forward, pool = graphed(), graphed(kind="forward"), ThreadPoolExecutor(1)
    pool.submit(lambda: forward(0).sum()).result()
    assert values(list(pool.map(serve, range(8)))) == list(range(1, 9))


def test_a_thread_waits_for_the_stream_that_last_used_its_graphs():
    def serve(stream):
        device.use_stream(stream)
        return model(1)[0].item()

    model, streams = graphed(), [device.Stream() for _ in range(4)]
    assert [on_new_thread(serve, stream) for stream in streams] == [2] * 4
    assert streams[2] in streams[3].waited_for


def test_a_thread_waits_for_the_stream_of_its_graphs_first_step():
    def serve(stream):
        device.use_stream(stream)
        torch.compiler.cudagraph_mark_step_begin()  # the first mark is -1, as is torch's generation before any step
        return model(1)[0].item()

    torch._inductor.config.triton.skip_cudagraph_warmup = True
    model, streams = graphed(), [device.Stream() for _ in range(2)]
    assert [on_new_thread(serve, stream) for stream in streams] == [2] * 2
    assert streams[0] in streams[1].waited_for


def test_kept_graphs_do_not_outnumber_the_threads_that_were_active_together():
    def serve(_):
        answers = [model(value)[0].item() for value in range(3)]
        all_there.wait()
        return answers

    model, all_there = graphed(), threading.Barrier(3, timeout=LONG)
    for _ in range(5):
        tasks = [Task(serve, index) for index in range(3)]
        assert list(map(result_once_gone, tasks)) == [[1, 2, 3]] * 3
    assert counts["record"] == 3
    assert live_graphs() == 3


@pytest.mark.parametrize("kind", ["inference", pytest.param("forward", marks=can_move)])
def test_an_ending_thread_leaves_nothing_for_cpp_to_free(kind):
    """C++ would take the GIL for that after the thread's end, which aborts a process that is exiting."""

    model, stashed, native = graphed(kind=kind), set(), torch._C
    stash, remove = native._stash_obj_in_tls, getattr(native, "_remove_obj_from_tls", None)
    native._stash_obj_in_tls = lambda name, value: (stashed.add((threading.get_ident(), name)), stash(name, value))
    if remove:
        native._remove_obj_from_tls = lambda name: (stashed.discard((threading.get_ident(), name)), remove(name))
    on_new_thread(model, 0)
    assert stashed == set()


@pytest.mark.harmless
def test_graphs_are_freed_with_their_model():
    model, pool = graphed(), ThreadPoolExecutor(1)
    for run in (on_new_thread, lambda function: pool.submit(function).result(), lambda function: function()):
        run(lambda model=model: [model(0).sum() for _ in range(4)])
    del model
    assert live_graphs() == 0


@pytest.mark.parametrize("who", ["this thread", "another thread"])
def test_an_output_outlasts_a_reset_and_then_frees_the_pool(who):
    model = graphed()
    for _ in range(4):
        output = model(1)
    (pool,) = map(weakref.ref, device._pools.values())
    trees.reset_cudagraph_trees() if who == "this thread" else on_thread(trees.reset_cudagraph_trees)
    del model  # as dynamo's part of a reset drops the compiled code
    gc.collect()
    assert output[0] == 2
    del output
    gc.collect()
    assert pool() is None


@pytest.mark.on_stock("cached_tensorimpls_enabled")
def test_a_worker_goes_on_serving_after_the_main_thread_has_reset_its_graphs():
    old, new, pool = graphed(), graphed(), ThreadPoolExecutor(1)  # inductor's generated module keeps `old` alive too
    pool.submit(old, 0).result()
    old(0)
    trees.reset_cudagraph_trees()
    assert [pool.submit(lambda: new(1)[0].item()).result() for _ in range(4)] == [2] * 4


@pytest.mark.harmless
def test_a_reset_does_not_wait_for_a_call():
    call = Task(graphed(pause := Pause()), 1)
    with pause:
        torch.compiler.reset(), trees.reset_cudagraph_trees()
    assert call.result()[0] == 1


@pytest.mark.harmless
def test_the_users_code_runs_on_the_calling_thread():
    def op(x):
        assert lock.acquire(timeout=LONG)
        lock.release()
        return x * state.scale

    def serve():
        state.scale = 10
        with lock:
            return [model(value)[0].item() for value in range(4)]

    state, lock, model = threading.local(), threading.RLock(), graphed(op)
    assert on_thread(serve) == [0, 10, 20, 30]


@pytest.mark.harmless
def test_first_calls_beside_warm_ups_all_end(caplog):
    models = [graphed() for _ in range(6)]
    assert together(6, lambda index: [model(index)[0].item() for model in models * 3]) == [
        [index + 1] * 18 for index in range(6)
    ]
    assert messages(caplog) == []


def test_a_backward_pass_on_autograds_thread_uses_the_graphs_of_its_starter():
    def train():
        for value in range(3):
            saved = forward(value)
            results = []
            backward_on_autograds_thread(lambda: results or on_engine_thread(results, saved))  # noqa: B023
            assert results == [2 * value + 2]
        manager = trees.get_container(0).tree_manager
        return sorted(mode.name for mode in manager.id_to_mode.values()), all_there.wait() >= 0

    def on_engine_thread(results, saved):
        if type(threading.current_thread()).__name__ == "_DummyThread":
            results.append(backward(saved)[0].item())

    forward, backward = graphed(kind="forward"), part_of_a_step(lambda x: 2 * x, "backward")
    all_there = threading.Barrier(2, timeout=LONG)
    first = Task(train).until_blocked()
    assert [on_thread(train), first.result()] == [(["BACKWARD", "FORWARD"], True)] * 2


@pytest.mark.harmless
def test_a_custom_op_reads_each_new_threads_own_state_and_no_graph_is_left_behind():
    def compiled_code(inputs):
        x = inputs.pop()
        if device.is_capturing():  # a recording keeps the value that the op has read
            return device.record(lambda x, scale=REQUEST.scale: x * scale, x)
        return [torch.ops.tests.scaled(x)]

    def request(scale):
        REQUEST.scale = scale
        return [(torch.compiler.cudagraph_mark_step_begin(), model(1)[0].item())[1] for _ in range(3)]

    model = device.cudagraphify(compiled_code, "inference")
    assert [on_new_thread(request, scale) for scale in range(6)] == [[scale] * 3 for scale in range(6)]
    assert live_graphs() <= 1


GENERATED_MODULE = """
import torch, simulated_device as device
class Kernel:  # as a JITFunction, which has its module's globals and no code
    __globals__ = globals()
kernel = Kernel()
def call(inputs):
    x = inputs.pop()
    return device.record(torch.neg, x) if device.is_capturing() else [torch.ops.aten.neg(x)]
"""


@pytest.mark.parametrize("wrapper", ["python", pytest.param("cpp", marks=pytest.mark.harmless)])
def test_a_graph_is_handed_on_only_if_we_can_see_that_all_its_ops_are_torchs_own(wrapper):
    exec(GENERATED_MODULE, module := {"inductor_entry": None} if wrapper == "cpp" else {})
    model = device.cudagraphify(module["call"], "inference")
    assert values([on_new_thread(model, value) for value in range(6)]) == [0, -1, -2, -3, -4, -5]
    assert counts["record"] == (wrapper == "python")


def test_graphs_are_handed_on_where_the_first_graph_is_what_imports_the_trees():
    code = """
        import sys, torch._inductor.compile_fx as compile_fx

        assert "torch._inductor.cudagraph_trees" not in sys.modules
        facts = {"device_index": 0, "stack_traces": [], "is_backward": False, "is_inference": True}
        run = compile_fx.cudagraphify(print, (), **facts)
        assert hasattr(run, "_autopatch_graph")
    """
    python(code)


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
@pytest.mark.parametrize("calls", [1, 2])
def test_a_loop_that_keeps_its_last_output_stops_synchronizing(calls):
    def loop(steps):
        for value in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            outputs = [model(value + offset) for offset in range(calls)]
            assert values(kept) == [value + offset for offset in range(len(kept))] or not value
            kept[:] = outputs
            Future().set_result(None)
        return counts["synchronize"], counts["record"]

    model, kept, pool = graphed(), [], ThreadPoolExecutor(1)
    early, late = pool.submit(lambda: (loop(10), loop(200))).result()
    assert early == late


@can_move
@pytest.mark.harmless
def test_a_future_that_resolves_within_a_step_moves_nothing():
    def step():
        hidden = first(1)
        address = hidden.data_ptr()
        Future().set_result(hidden)
        return hidden.data_ptr() == address

    first = graphed()
    assert on_thread(lambda: [step() for _ in range(4)]) == [True] * 4
    assert not hasattr(Future.set_result, "__wrapped__")


def test_a_new_thread_takes_over_the_graphs_of_its_own_device():
    def on_device(index):
        facts = {"is_backward": False, "is_inference": True, "stack_traces": [None]}
        graph = compile_fx.cudagraphify(device.negate, (), device_index=index, **facts)
        return lambda: [torch.compiler.cudagraph_mark_step_begin() or graph([torch.ones(2)])[0].sum() for _ in range(3)]

    device.install()
    replicas = [on_device(index) for index in range(3)]
    for index in (0, 1, 2, 2, 0, 1, 1):
        on_new_thread(replicas[index])
    assert (counts["pool"], counts["record"]) == (3, 3)


@pytest.mark.on_stock(OVERWRITTEN)
def test_reuse_can_be_switched_off_alone():
    restart(AUTOPATCH_DISABLE="cudagraph-reuse")
    model = graphed()
    for _ in range(2):
        assert on_new_thread(lambda: values([model(value) for value in range(4)])) == [1, 2, 3, 4]
    assert counts["record"] == 2
    assert live_graphs() == 0


@pytest.mark.harmless
def test_a_workers_reset_frees_its_graphs():
    def serve_and_reset():
        for value in range(4):
            model(value).sum()
        before = live_graphs()
        trees.reset_cudagraph_trees()
        return before, live_graphs()

    model = graphed()
    assert on_thread(serve_and_reset) == (1, 0)


@pytest.mark.harmless
def test_a_worker_records_without_libcuda():
    def refuse(event, arguments):
        if event == "ctypes.dlopen" and "libcuda" in str(arguments[0]):
            raise OSError("no such file")

    sys.addaudithook(refuse)
    device.Stream.cuda_stream = device.Stream.device_index = 0
    model = graphed()
    assert on_thread(lambda: [model(value)[0].item() for value in range(3)]) == [1, 2, 3]


@can_move
@pytest.mark.on_stock(OVERWRITTEN)
def test_on_an_untested_release_a_worker_gets_copies_and_the_main_thread_does_not(caplog):
    torch.__version__ = type(torch.__version__)("2.99.0")
    restart(AUTOPATCH_STRICT=1)
    model = graphed()
    assert values(on_thread(lambda: [model(value) for value in range(5)])) == [1, 2, 3, 4, 5]
    assert len({model(value).data_ptr() for value in range(6)}) <= 2
    assert messages(caplog) == []


@can_move
@pytest.mark.parametrize("strict", [0, 1])
def test_on_an_untested_release_a_worker_is_told_of_outputs_that_we_cannot_copy(strict, caplog):
    torch.__version__ = type(torch.__version__)("2.99.0")
    restart(AUTOPATCH_STRICT=strict)
    model = graphed(kind="forward")
    model(0).sum()
    assert messages(caplog) == []
    with pytest.raises(RuntimeError, match="cannot protect") if strict else nullcontext():
        on_thread(lambda: [model(0).sum() for _ in range(3)])
    assert sum("cannot protect" in message for message in messages(caplog)) == 1 - strict
