"""Where a setting goes: docs/settings.md, rule by rule."""

import _thread
import asyncio
import contextvars
import gc
import mmap
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import LONG, THREADS_INHERIT, Pause, Task, on_thread, our_calls, restart
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch_support import TORCH, backward_on_autograds_thread, per_context

pytestmark = per_context


def limit():
    return dynamo.recompile_limit


def assign(value):
    dynamo.recompile_limit = value


def started_pool(**options):
    pool = ThreadPoolExecutor(1, **options)
    pool.submit(int).result()
    return lambda function, *args: pool.submit(function, *args).result(LONG)


def on_raw_thread(function):
    answers = queue.Queue()
    _thread.start_new_thread(lambda: answers.put(function()), ())
    return answers.get(timeout=LONG)


def on_timer(function):
    answers = queue.Queue()
    threading.Timer(0, lambda: answers.put(function())).start()
    return answers.get(timeout=LONG)


def on_subclass(function):
    class Worker(threading.Thread):
        def run(self):
            self.answer = function()

    worker = Worker()
    worker.start()
    worker.join()
    return worker.answer


def in_new_pool(function):
    return ThreadPoolExecutor(1).submit(function).result()


def in_pool_map(function):
    return next(ThreadPoolExecutor(1).map(lambda _: function(), [0]))


def in_asyncio_executor(function):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(None, function)

    return asyncio.run(main())


def in_empty_context(function):
    return contextvars.Context().run(function)


INHERITORS = [on_thread, on_timer, on_subclass, in_new_pool, in_pool_map, in_asyncio_executor]


@pytest.mark.parametrize("elsewhere", [*INHERITORS, on_raw_thread, in_empty_context])
def test_main_thread_reaches(elsewhere):
    assign(84)
    assert elsewhere(limit) == 84


def test_main_thread_reaches_running_threads_and_the_last_assignment_wins():
    worker = started_pool()
    for value in (84, 8, 3):
        assign(value)
        assert worker(limit) == value


def test_nested_keys_aliases_and_other_modules():
    worker = started_pool()
    inductor.triton.cudagraphs, dynamo.cache_size_limit = True, 21
    torch._functorch.config.activation_memory_budget = 0.5
    torch.compiler.config.cache_key_tag = "tag"
    assert worker(lambda: inductor.triton.cudagraphs) is True
    assert worker(limit) == 21
    assert worker(lambda: torch._functorch.config.activation_memory_budget) == 0.5
    assert worker(lambda: torch.compiler.config.cache_key_tag) == "tag"


def test_a_config_module_imported_later(tmp_path, monkeypatch):
    (tmp_path / "late_config.py").write_text(
        "import sys\nfrom torch.utils._config_module import install_config_module\n"
        "size = 1\ninstall_config_module(sys.modules[__name__])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import late_config

    late_config.size = 2
    assert on_raw_thread(lambda: late_config.size) == 2


def test_any_asyncio_task_of_the_main_thread_assigns_for_all():
    async def set_up():
        assign(84)

    asyncio.run(set_up())
    assert limit() == 84
    assert on_thread(limit) == 84


def test_autograd_engine_thread_sees_the_main_thread():
    seen = {}

    assign(40)
    backward_on_autograds_thread(lambda: seen.update({threading.get_ident(): limit()}))
    assert list(seen.values()) == [40, 40]


@pytest.mark.parametrize("elsewhere", INHERITORS)
def test_a_worker_reaches_what_it_starts_but_not_its_parent_or_siblings(elsewhere):
    assert on_thread(lambda: (assign(3), limit(), elsewhere(limit))[1:]) == (3, 3)
    assert limit() == 8
    assert elsewhere(limit) == 8


def test_a_worker_does_not_reach_a_thread_that_it_started_earlier():
    def worker():
        assign(20)
        pause = Pause()
        child = Task(lambda: (pause(), limit())[1])
        with pause:
            assign(33)
        return child.result()

    assert on_thread(worker) == 20


@pytest.mark.parametrize("elsewhere", INHERITORS)
def test_a_patch_reaches(elsewhere):
    with dynamo.patch(recompile_limit=5):
        assert elsewhere(limit) == 5
    assert elsewhere(limit) == 8


def test_a_patch_ends_for_a_thread_but_lasts_for_a_pool_task():
    pauses, pool = (Pause(), Pause()), ThreadPoolExecutor(1)
    with dynamo.patch(recompile_limit=5):
        thread = Task(lambda: (pauses[0](), limit())[1])
        task = pool.submit(lambda: (pauses[1](), limit())[1])
    with pauses[0], pauses[1]:
        pass
    assert thread.result() == 8
    assert task.result() == 5
    assert pool.submit(limit).result() == 8


@pytest.mark.harmless
def test_a_patch_stays_out_of_running_threads_and_sibling_tasks():
    async def main():
        opened, checked = asyncio.Event(), asyncio.Event()

        async def patching():
            with dynamo.patch(recompile_limit=5):
                opened.set()
                await checked.wait()

        task = asyncio.create_task(patching())
        await opened.wait()
        seen = limit(), on_raw_thread(limit)
        checked.set()
        await task
        return seen

    assert asyncio.run(main()) == (8, 8)


@pytest.mark.harmless
def test_one_patch_decorator_serves_overlapping_threads():
    pause = Pause()
    function = dynamo.patch(recompile_limit=5)(lambda: (pause(), limit())[1])
    first = Task(lambda: (function(), limit()))
    with pause:
        assert on_thread(lambda: (function(), limit())) == (5, 8)
    assert first.result() == (5, 8)


@pytest.mark.harmless
def test_an_assignment_inside_a_patch_ends_with_it():
    with dynamo.patch(recompile_limit=5):
        assign(6)
        assert limit() == 6
        assert on_raw_thread(limit) == 8
    assert limit() == 8


def finished_patch():
    with dynamo.patch(recompile_limit=5):
        pass


def failed_patch():
    with pytest.raises((AttributeError, KeyError)), dynamo.patch(recompile_limit=5, no_such_key=1):
        pass


def mock_patch():
    with mock.patch.object(dynamo, "recompile_limit", 5):
        assert limit() == 5


def save_assign_restore():
    saved = limit()
    assign(5)
    assign(saved)


def save_and_load_config():
    dynamo.load_config(dynamo.save_config())


def eager_cond():
    torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(2),))


@pytest.mark.parametrize(
    "passing", [limit, finished_patch, failed_patch, mock_patch, save_assign_restore, save_and_load_config, eager_cond]
)
def test_nothing_temporary_hides_a_later_assignment(passing):
    worker = started_pool()
    assign(20)
    worker(passing)
    assign(84)
    assert worker(limit) == 84


def test_a_pool_worker_keeps_what_it_assigned_and_inherits_nothing_for_life():
    worker = started_pool(initializer=assign, initargs=(16,))
    assign(84)
    assert worker(limit) == 16
    assert limit() == 84
    other = on_thread(lambda: (assign(33), started_pool())[1])
    assert other(limit) == 84
    other(assign, 50)
    assert other(limit) == 50


@pytest.mark.parametrize(
    ("assigned", "read"),
    [([8], 8), ([8, 8], 8), ([5, 5], 5), ([8, 5, 8], 8), ([5, 8], 84), ([5, 5, 6, 8], 84), ([5, 8, 8], 8)],
)
def test_only_a_change_back_to_the_covered_value_removes_an_override(assigned, read):
    worker = started_pool()
    for value in assigned:
        worker(assign, value)
    assign(84)
    assert worker(limit) == read
    assert on_thread(limit) == 84


def test_an_override_stays_when_it_is_assigned_what_the_main_thread_has_by_now():
    worker = started_pool()
    worker(assign, 5), assign(20), worker(assign, 20), assign(84)
    assert worker(limit) == 20
    assert on_thread(limit) == 84


@pytest.mark.parametrize("link", ["pool task", "thread"])
def test_a_chain_of_patches_keeps_only_the_values_that_can_be_read(link):
    class Value:
        pass

    def step(left, has_left_its_block):
        values.add(value := Value())
        with dynamo.patch(repro_level=value):
            assert has_left_its_block.wait(LONG)  # or all the blocks could be open at once, with their values in use
            if left:
                start(step, left - 1, left_mine := threading.Event())
            else:
                gc.collect()  # torch makes a class for each patch, and that cycle holds its values
                answers.put((dynamo.verbose, len(values)))
        left and left_mine.set()

    if link == "thread" and THREADS_INHERIT:
        pytest.skip("on stock too, each copy of the context keeps torch's record of every patch")
    start = ThreadPoolExecutor(2).submit if link == "pool task" else Task
    values, answers = weakref.WeakSet(), queue.Queue()
    (first := threading.Event()).set()
    with dynamo.patch(verbose=True):
        start(step, 300, first)
        verbose, alive = answers.get(timeout=LONG)
    assert verbose
    assert alive < 20


def test_a_default_container_is_one_object():
    worker = started_pool()
    worker(lambda: dynamo.reorderable_logging_functions.add(print))
    assert print in dynamo.reorderable_logging_functions


def test_public_setters_count_as_the_callers_assignment():
    dynamo.load_config({"recompile_limit": 84})
    torch.use_deterministic_algorithms(True)
    assert on_raw_thread(lambda: (limit(), inductor.deterministic)) == (84, True)


@pytest.mark.harmless
def test_a_write_by_torch_is_never_process_wide():
    scope = {"__name__": "torch.some_module", "dynamo": dynamo}
    exec("dynamo.recompile_limit = 999", scope)
    assert limit() == 999
    assert on_raw_thread(limit) == 8


def test_cache_keys_follow_what_the_thread_reads():
    def keys():
        return inductor.get_hash(), pickle.loads(inductor.save_config()), inductor.save_config_portable()

    worker = started_pool()
    before = worker(keys)
    inductor.max_autotune = True
    after = worker(keys)
    assert after == keys()
    assert all(old != new for old, new in zip(before, after, strict=True))
    with inductor.patch(max_autotune=False):
        assert worker(keys) == before


def test_share_all():
    restart(AUTOPATCH_SHARE="all")
    on_thread(assign, 33)
    assert limit() == 33
    assert on_raw_thread(limit) == 33
    with dynamo.patch(recompile_limit=5):
        assert on_raw_thread(limit) == 33


@pytest.mark.harmless
@pytest.mark.parametrize("elsewhere", INHERITORS)
def test_the_applications_context_variables_go_where_they_did(elsewhere):
    tenant = contextvars.ContextVar("tenant", default=None)
    tenant.set("a")
    plain = elsewhere(tenant.get)  # "a" on a free-threaded build
    with dynamo.patch(recompile_limit=5):
        assert elsewhere(tenant.get) == plain
    worker = started_pool()
    before = worker(tenant.get)
    tenant.set("b")
    with dynamo.patch(recompile_limit=5):
        assert worker(tenant.get) == before


@pytest.mark.harmless
def test_threads_and_task_arguments_are_freed_without_the_collector():
    gc.disable()
    with dynamo.patch(recompile_limit=5):
        thread, argument, pool = threading.Thread(target=limit), torch.ones(1), ThreadPoolExecutor(1)
        thread.start()
        thread.join()
        assert pool.submit(lambda fn, task: (len(fn), task), fn=argument, task=2).result() == (1, 2)
        pool.shutdown()
    references = weakref.ref(thread), weakref.ref(argument)
    del thread, argument
    assert [reference() for reference in references] == [None, None]


@pytest.mark.harmless
def test_unsetting_a_key_brings_back_its_default_container():
    for _ in range(2):
        inductor.post_grad_fusion_options["pass"] = {}
        inductor._config["post_grad_fusion_options"].user_override.set(torch.utils._config_module._UNSET_SENTINEL)
        assert inductor.post_grad_fusion_options == {}


@pytest.mark.harmless
@pytest.mark.skipif(TORCH < (2, 14), reason="dynamo cannot trace a setting's ContextVar")
def test_a_fullgraph_function_can_copy_the_config():
    def scale(x):
        return x * torch._functorch.config.get_config_copy()["activation_memory_budget"]

    assert torch.compile(scale, backend="eager", fullgraph=True)(torch.ones(1)) == 1


@pytest.mark.harmless
@pytest.mark.skipif(TORCH < (2, 13), reason="torch 2.12 has one cache for all threads, which we cannot use")
@pytest.mark.parametrize("key", [inductor.get_hash, lambda: inductor.save_config_portable(readonly_values=True)])
def test_a_cache_key_is_not_made_again_while_nothing_changes(key):
    with dynamo.patch(verbose=True):
        key()
        assert len(our_calls(key)) < 10


def test_a_threads_cache_key_follows_the_end_of_the_block_that_it_inherited():
    def before_and_after():
        return inductor.get_hash(), pause(), inductor.get_hash()

    pause = Pause()
    with inductor.patch(max_autotune=True):
        inside, thread = inductor.get_hash(), Task(before_and_after)
        pause.__enter__()
    pause.__exit__()
    assert thread.result() == (inside, None, inductor.get_hash())


@pytest.mark.harmless
def test_the_main_threads_way_to_map_a_checkpoint_does_not_reach_a_worker(tmp_path):
    def load_and_edit():
        torch.load(tmp_path / "weights", mmap=True).zero_()

    torch.save(torch.ones(4), tmp_path / "weights")
    worker = started_pool()
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        worker(load_and_edit)
    assert torch.load(tmp_path / "weights").tolist() == [1] * 4


def replace_by_assignment(name, variable):
    setattr(inductor, name, variable)


def replace_in_the_dict(name, variable):
    vars(inductor)[name] = variable


@pytest.mark.skipif(TORCH < (2, 13), reason="torch 2.12 has no such variables")
@pytest.mark.parametrize("replace", [replace_by_assignment, replace_in_the_dict])
def test_cache_keys_follow_after_a_library_has_renewed_torchs_cache_variables(replace):
    def keys():
        return inductor.get_hash(), inductor.save_config_portable(readonly_values=True)["max_autotune"]

    for name in ("_hash_dirty_var", "_hash_cache_var", "_get_dict_dirty_keys_var", "_get_dict_cache_var"):
        replace(name, contextvars.ContextVar(name, default=True if name == "_hash_dirty_var" else None))
    worker = started_pool()
    before = worker(keys)
    inductor.max_autotune = True
    assert worker(keys) == keys() != before


@pytest.mark.harmless
@pytest.mark.parametrize("values", [[64, 64], [64, 8], [8]])
def test_beside_a_library_that_copies_assignments_into_the_default(values):
    def assign_and_copy(value):
        assign(value)
        dynamo._config["recompile_limit"].default = value

    for value in values:
        assign_and_copy(value)
    on_thread(assign_and_copy, 2)
    assert limit() == values[-1]


@pytest.mark.harmless
@pytest.mark.parametrize("workers_value", [2, 5, 8])
@pytest.mark.parametrize("main_restores_at", [1, 2, 3])
def test_a_worker_does_not_keep_a_value_that_the_main_thread_set_for_a_moment(workers_value, main_restores_at):
    worker = started_pool()
    assign(5)
    saved = worker(limit)
    steps = [lambda: worker(assign, workers_value), lambda: worker(assign, saved)]
    steps.insert(main_restores_at - 1, lambda: assign(8))
    for step in steps:
        step()
    assert (limit(), worker(limit)) == (8, 8)


@pytest.mark.harmless
def test_a_worker_that_has_saved_nothing_reads_back_what_it_assigns():
    worker = started_pool()
    assign(3), worker(assign, 5), assign(5), worker(assign, 3)
    assert worker(limit) == 3
