"""Real signals, at seeded moments in each operation that we wrap. Afterwards every thread can go on."""

import _thread
import contextlib
import contextvars
import faulthandler
import functools
import gc
import logging
import random
import signal
import statistics
import sys
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor

import operations
import pytest
import sample_kernels
import torch
from operations import X
from simulated_device import graphed
from support import LONG, Pause, Task, is_blocked, messages, on_thread, restart, states, wait_until
from torch._dynamo import config, convert_frame
from torch_support import fake_gpu, new_function, per_context, tuned

import autopatch
from autopatch.core import locks, scopes
from autopatch.patches import devices
from autopatch.patches.dynamo import keep_global_state

pytestmark = [pytest.mark.harmless, pytest.mark.slow]


def interrupt_often(operation, count):
    """Returns how many calls were cut short."""

    def on_alarm(*_):
        if is_armed:
            raise KeyboardInterrupt

    signal.alarm(0)  # the watchdog needs another clock
    faulthandler.dump_traceback_later(10 * LONG, exit=True, file=sys.__stderr__)
    signal.signal(signal.SIGALRM, on_alarm)
    # torch logs, and the standard library's handlers can be left locked.
    logging.disable(logging.INFO), logging.getLogger("torch.__trace").handlers.clear()
    sys.unraisablehook = lambda _: None  # some land in a weakref's callback
    seconds = statistics.median(timeit.repeat(operation, repeat=7, number=1))  # the first calls warm up
    rng, hits, is_armed = random.Random(count), 0, False
    for number in range(count):
        try:
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, seconds))
                operation()
            finally:
                is_armed = False
        except BaseException as error:  # upstream's own clean-up may turn it into another
            hits += 1
            last = repr(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if held():
            gc.collect()  # one of upstream's generators may be waiting to be closed
        assert held() == [], f"after interrupt {number}: {last}"
    return hits


def held():
    # Up to torch 2.10 we keep these for each compile. A signal as their __exit__ begins leaves them open on stock too.
    metrics = getattr(torch._dynamo.utils, "_METRICS_CONTEXT", None)
    holds = [scope for scope in scopes.here.scopes if scope.values and metrics not in scope.values]
    return [scope.values for scope in holds] + [lock for lock in list(locks._every_lock) if lock._is_owned()]


def everything_works():
    operations.compile_(), operations.trace(), operations.cold_launch()
    config.repro_level = 3
    assert config.repro_level == 3
    assert not torch.compiler.is_compiling()


def cold_launch():
    kernel = tuned()
    return lambda: (kernel.cache.clear(), kernel.run(None, 1))


def warm_launch():
    kernel = tuned()
    return lambda: kernel.run(None, 1)


def kernel_load():
    fake_gpu()
    kernel = sample_kernels.write_block_size.warmup(torch.zeros(1), 1, 16, grid=(1,))
    unloaded = dict(vars(kernel))
    return lambda: (vars(kernel).update(unloaded), kernel._init_handles())


def replay():
    graph = graphed()
    return lambda: graph(1)


def synchronize():
    torch._C._cuda_synchronize = int
    restart()
    return torch._C._cuda_synchronize


def lazy_graph():
    graph = torch.fx._lazy_graph_module._LazyGraphModule({}, torch.fx.symbolic_trace(new_function()).graph)
    return graph._real_recompile


def hollow(owner, name):
    """While `HOLLOW` has an item, upstream's function does nothing. So nearly every signal lands in our wrapper."""

    def stub(*args, **kwargs):
        return NOTHING_COMPILED if HOLLOW else stock(*args, **kwargs)

    autopatch.uninstall()
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(stub))
    autopatch.install()
    HOLLOW.append(name)


HOLLOW, NOTHING_COMPILED = [], torch._dynamo.types.ConvertFrameReturn(apply_to_code=False)


def around_a_compile():
    hollow(convert_frame.ConvertFrameAssert, "__call__")
    frame = (lambda x: sys._getframe())(X)
    return functools.partial(convert_frame.ConvertFrameAssert(None), frame, None, None, {})


def around_a_cache_miss():
    hollow(convert_frame.CatchErrorsWrapper, "__call__")
    return functools.partial(convert_frame.CatchErrorsWrapper(held, None), sys._getframe(), None, {})


def around_a_trace():
    hollow(torch.fx.Tracer, "trace")
    return torch.fx.Tracer().trace


def around_inductor():
    hollow(torch._inductor.compile_fx, "_compile_fx_inner")
    return torch._inductor.compile_fx._compile_fx_inner


def submit_in_a_tuning():
    hollow(ThreadPoolExecutor, "submit")
    pool = ThreadPoolExecutor(1)
    kernel = tuned(lambda x, n, B: pool.submit(int), blocks=(16, 32))
    return lambda: (kernel.cache.clear(), kernel.run(None, 1))


def assignment():
    return lambda: (setattr(config, "repro_level", 4), config.get_hash(), torch.set_default_dtype(torch.float32))


def stance():
    return lambda: torch.compiler.set_stance("default")


def reporting():
    return autopatch.report


def reset():
    on_thread(operations.compile_)
    return functools.partial(torch._dynamo.reset_code, operations.compile_.__code__)


SHORT = [cold_launch, warm_launch, kernel_load, replay, synchronize, lazy_graph, assignment, reset]
SHORT += [around_a_compile, around_a_cache_miss, around_a_trace, around_inductor, submit_in_a_tuning, stance, reporting]


@pytest.mark.parametrize("prepare", SHORT)
def test_thousands_of_signals_in_a_short_operation(prepare, caplog):
    restart(AUTOPATCH_AUTOTUNE_WAIT=5)
    assert interrupt_often(prepare(), 3000) > 100
    HOLLOW.clear()
    on_thread(everything_works), everything_works()
    assert messages(caplog) == []
    assert gc.isenabled()


@pytest.mark.parametrize("is_lock", [True, False])
def test_a_signal_while_an_error_unwinds(is_lock):
    """Python 3.10 runs the handler as the error enters a `finally`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_and_fail = functools.partial(list, map(int, iter(_thread.interrupt_main, 0)))  # with no Python in between
    lock, scope = locks.Lock(), scopes.Scope({"open": True})
    with pytest.raises(KeyboardInterrupt):
        locks.run_locked(lock, devices.TUNING, signal_and_fail) if is_lock else scope.run(signal_and_fail)
    assert held() == []


def test_a_signal_handler_that_stalls_a_short_lock_costs_its_helper_one_deadline(caplog):
    def wait_for_a_helper(*_):
        on_thread(torch.set_default_dtype, torch.float64)

    locks.SHORT_WAIT = 0.1
    signal.signal(signal.SIGUSR1, wait_for_a_helper)
    keep_global_state._lock.guard(signal.raise_signal)(signal.SIGUSR1)
    assert torch.get_default_dtype() == torch.float64
    assert len(messages(caplog)) == (states()["keep-global-state"] == "applied")


@per_context
@pytest.mark.parametrize("is_reused", [False, True])
def test_assignments_work_after_signals_at_the_edges_of_a_patch(is_reused):
    def enter_and_leave():
        with reused if is_reused else config.patch(verbose=True):
            pass

    reused = config.patch(verbose=True)
    assert interrupt_often(enter_and_leave, 3000) > 100
    gc.collect()
    config.recompile_limit, config.verbose = 64, "assigned"
    assert config.recompile_limit == 64
    assert config.verbose == "assigned"
    if autopatch.status()[0].state == "applied":
        assert contextvars.Context().run(lambda: config.recompile_limit) == 64
        assert is_reused or contextvars.Context().run(lambda: config.verbose) == "assigned"


@pytest.mark.parametrize(("operation", "count"), [(operations.trace, 200), (operations.compile_, 30)])
def test_signals_in_a_whole_trace_or_compile(operation, count, caplog):
    """Upstream may break itself, so this asks only that nobody waits for us."""
    assert interrupt_often(operation, count) > count / 10
    Task(everything_works).exception(LONG)
    assert messages(caplog) == []


@pytest.mark.parametrize("holder", [operations.compile_, operations.trace, operations.in_hook])
@pytest.mark.parametrize("waiter", [operations.compile_, operations.trace, operations.cold_launch])
def test_ctrl_c_while_waiting_for_another_thread(holder, waiter, caplog):
    def interrupt_the_wait():
        wait_until(lambda: has_ended or is_blocked(threading.main_thread()))
        if not has_ended:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if (holder, waiter) == (operations.trace, operations.compile_) and states()["fx-turns"] != "applied":
        pytest.skip("on stock, a compile beside a trace does not wait but raises")
    holding, has_ended = Task(holder, pause := Pause()), []
    with pause, contextlib.suppress(KeyboardInterrupt):
        interrupter = Task(interrupt_the_wait)
        waiter()
        has_ended.append(True)
        interrupter.result()
    holding.result()
    on_thread(everything_works), everything_works()
    assert held() == []
    assert messages(caplog) == []
