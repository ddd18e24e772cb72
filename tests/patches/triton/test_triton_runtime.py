"""Triton's allocator, kernel loading and cache folder."""

import builtins
import contextvars
import errno
import gc
import os
import sysconfig
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import sample_kernels
import torch
import triton
from support import LONG, THREADS_INHERIT, Pause, Task, on_thread
from torch_support import TRITON, fake_gpu
from triton.runtime import _allocation

per_context_allocator = pytest.mark.skipif(TRITON < (3, 5), reason="the allocator is process-wide in Triton 3.4")


def use(name):
    triton.set_allocator(lambda size, alignment, stream: name)


def allocate():
    """As Triton's launcher does."""
    return _allocation._allocator.get()(64, 16, None)


@per_context_allocator
@pytest.mark.on_stock("no allocator was set")
def test_the_main_threads_allocator_reaches_every_context():
    pool = ThreadPoolExecutor(1)
    with pytest.raises(RuntimeError, match="no allocator was set"):
        pool.submit(allocate).result()
    for name in ("first", "second"):
        use(name)
        assert {allocate(), pool.submit(allocate).result(), contextvars.Context().run(allocate)} == {name}
    assert type(_allocation._allocator) is contextvars.ContextVar


@per_context_allocator
@pytest.mark.on_stock("no allocator was set")
def test_a_workers_allocator_reaches_only_what_it_starts():
    use("main")
    pool = ThreadPoolExecutor(1)
    seen = on_thread(lambda: (use("worker"), allocate(), on_thread(allocate), pool.submit(allocate).result())[1:])
    assert seen == ("worker",) * 3
    assert allocate() == "main"
    assert pool.submit(allocate).result() == "main"


@per_context_allocator
@pytest.mark.on_stock("no allocator was set")
def test_save_set_and_restore_does_not_hide_a_later_allocator():
    def borrow():
        saved = _allocation._allocator.get()
        use("borrowed")
        triton.set_allocator(saved)

    use("first")
    pool = ThreadPoolExecutor(1)
    pool.submit(borrow).result()
    borrow()
    assert allocate() == "first"
    assert pool.submit(allocate).result() == "first"
    use("second")
    assert pool.submit(allocate).result() == "second"


@per_context_allocator
@pytest.mark.on_stock("no allocator was set")
def test_an_allocator_may_call_the_one_that_it_replaced():
    use("inner")
    inner = _allocation._allocator.get()
    triton.set_allocator(lambda *request: f"outer {inner(*request)}")
    assert allocate() == "outer inner"
    assert on_thread(allocate) == "outer inner"


@pytest.mark.harmless
@per_context_allocator
def test_a_worker_that_sets_one_allocator_again_and_again_keeps_it():
    mine, pool = (lambda *request: "mine"), ThreadPoolExecutor(1)
    for _ in range(3):
        triton.set_allocator(mine)
        pool.submit(triton.set_allocator, mine).result()
        use("main")
        assert pool.submit(allocate).result() == "mine"


@per_context_allocator
@pytest.mark.on_stock("no allocator was set")
def test_inductors_allocator_holds_in_its_context_until_that_context_sets_another():
    def set_as_inductor():
        torch._inductor.runtime.triton_heuristics.triton.set_allocator(lambda *request: "inductor")

    pool = ThreadPoolExecutor(1)
    pool.submit(set_as_inductor).result()
    use("main")
    assert pool.submit(allocate).result() == "inductor"
    assert allocate() == "main"
    assert on_thread(allocate) == "main"
    set_as_inductor()
    assert allocate() == "inductor"
    assert on_thread(allocate) == ("inductor" if THREADS_INHERIT else "main")
    assert use("next") is None
    assert allocate() == "next"
    assert pool.submit(lambda: (use("own"), allocate())[1]).result() == "own"


@pytest.mark.harmless
@pytest.mark.parametrize("run", [lambda function: function(), on_thread], ids=["main", "worker"])
@per_context_allocator
def test_setting_an_allocator_before_each_launch_keeps_no_memory(run):
    def growth():
        use("first")
        tracemalloc.start()
        for _ in range(5000):
            use("again")
        return tracemalloc.get_traced_memory()[0]

    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")  # there a worker shows about 9 kB
    assert run(growth) < (20_000 if is_free_threaded else 5000)


@pytest.mark.harmless
@per_context_allocator
def test_each_task_of_the_main_thread_keeps_its_own_allocator():
    tasks = {name: contextvars.copy_context() for name in ("first", "second")}
    for name, context in tasks.items():
        context.run(use, name)
    use("main")
    assert [context.run(allocate) for context in tasks.values()] == list(tasks)


def launch():
    sample_kernels.write_block_size[(1,)](torch.zeros(1), 1, 16)


def test_no_thread_sees_a_half_loaded_kernel():
    pause = Pause()
    events = fake_gpu(on_load=pause)
    first = Task(launch)
    with pause:
        second = Task(launch).until_blocked()
    first.result(), second.result()
    gc.collect()
    assert events == [("load", 77), ("launch", 77), ("launch", 77)]


def test_a_kernel_gets_its_function_before_its_launcher():
    class Noting(dict):
        def __setitem__(self, name, value):
            super().__setitem__(name, value)
            if name == ("_run" if TRITON >= (3, 5) else "run"):
                functions.append(self["function"])

    fake_gpu()
    loading, functions = sample_kernels.write_block_size.warmup(torch.zeros(1), 1, 16, grid=(1,)), []
    loading.__dict__ = Noting(run=None, **vars(loading))  # as inductor unpickles it, with a `run` beside the property
    loading._init_handles()
    assert functions == [77]


@pytest.mark.harmless
def test_a_backend_that_gives_no_module_can_launch():
    events = fake_gpu()
    triton.runtime.driver.active.utils.load_binary = lambda *args: (None, 78, None, None, 1024)
    launch(), launch()
    assert events == [("launch", 78)] * 2


@pytest.mark.harmless
def test_a_kernel_that_does_not_fit_fails_every_time():
    fake_gpu()
    triton.runtime.driver.active.utils.get_device_properties = lambda device: {"max_shared_mem": -1}
    for _ in range(2):
        with pytest.raises(triton.OutOfResources):
            launch()


def inject(owner, name, code, times, ending):
    """Make a function fail for so many paths in the cache folder. Returns those paths."""
    real, failed = getattr(owner, name), []

    def failing(path, *args, **kwargs):
        if str(path).startswith(os.environ["TRITON_CACHE_DIR"]) and str(path).endswith(ending) and len(failed) < times:
            failed.append(path)
            raise OSError(code, os.strerror(code))
        return real(path, *args, **kwargs)

    setattr(owner, name, failing)
    return failed


@pytest.mark.parametrize("code", [errno.EBUSY, errno.ESTALE, errno.ENOTEMPTY])
@pytest.mark.on_stock("OSError")
def test_a_failed_clean_up_does_not_fail_a_write(code, tmp_path):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    events, failed = fake_gpu(), inject(os, "rmdir", code, 1000, "")
    launch()
    assert failed
    assert events[-1] == ("launch", 77)


@pytest.mark.parametrize("code", [errno.EBUSY, errno.ESTALE])
@pytest.mark.parametrize(
    ("owner", "name", "ending"),
    [(builtins, "open", ".json"), (type(triton.compiler.compiler.Path()), "open", ".cubin"), (os, "replace", ".ptx")],
    ids=["group", "binary", "rename"],
)
@pytest.mark.slow
@pytest.mark.on_stock("resource busy|Stale file handle")
def test_a_passing_error_is_retried(owner, name, ending, code, tmp_path):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    events = fake_gpu()
    if name == "open":  # fill the folder, so that the next launch reads from it
        launch()
        sample_kernels.write_block_size.device_caches.clear()
    failed = inject(owner, name, code, 2, ending)
    launch()
    assert len(failed) == 2
    assert events[-1] == ("launch", 77)


@pytest.mark.harmless
@pytest.mark.parametrize(("code", "times"), [(errno.EIO, 1), (errno.ESTALE, 1000)])
@pytest.mark.slow
def test_real_errors_surface(code, times, tmp_path):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    fake_gpu()
    inject(os, "replace", code, times, "")
    with pytest.raises(OSError, match=os.strerror(code)):
        launch()


@pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 has no method that only a miss calls")
@pytest.mark.parametrize("fails", [False, True])
def test_threads_share_a_plain_kernels_compile_and_after_a_failure_try_together(fails):
    def before_compile(**_):
        compiles.append(True)
        if pause(len(compiles) > 1):
            all_waiters.wait(LONG)
        if fails:
            raise ValueError("no kernel")

    fake_gpu()
    pause, compiles, all_waiters = Pause(), [], threading.Barrier(3)
    triton.knobs.runtime.jit_cache_hook = before_compile
    launch = partial(triton.jit(sample_kernels.write_block_size.fn)[(1,)], torch.ones(1), 1, 4)
    tasks = [Task(launch)]
    with pause:
        tasks += [Task(launch).until_blocked() for _ in range(3)]
        assert len(compiles) == 1
    assert [type(task.exception(LONG)) for task in tasks] == [ValueError if fails else type(None)] * 4
    assert len(compiles) == (4 if fails else 1)
