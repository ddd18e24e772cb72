"""A cold kernel's grid compiles in parallel: Triton's real JIT and compiler, over a driver that needs no GPU."""

import ctypes
import functools
import os
import re
import resource
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support import LONG, Pause, Task, fork, messages, on_thread, restart
from torch_support import TRITON, Timer, fake_gpu, tuned
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

import autopatch
from autopatch.core import cpus
from autopatch.patches.triton import progress
from autopatch.patches.triton.parallel_compile import compile_threads

pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 cannot hand a compile over")]
BLOCKS = (16, 32, 64, 128)


def store(out, n, B: tl.constexpr):
    tl.static_assert(B != 1)
    tl.store(out + tl.arange(0, B), 77000 + B)


class Rig:
    """For each compile that is not in the cache folder, `during(B)` is called in its last stage."""

    def __init__(self, folder, during=lambda block: None, blocks=BLOCKS, threads=4, options=(), **variables):
        restart(**{"TRITON_CACHE_DIR": folder, "AUTOPATCH_COMPILE_THREADS": threads, **variables})
        self.events, self.compiled, self.generated, self.timer = fake_gpu(), [], [], Timer()
        self.jit = triton.jit(store)
        configs = [triton.Config({"B": block}) for block in blocks]
        self.kernel = triton.autotune(configs, key=["n"], do_bench=self.timer, **dict(options))(self.jit)
        stock_make_ir, stock_make_cubin = triton.compiler.ASTSource.make_ir, CUDABackend.make_cubin

        def make_ir(source, *args, **kwargs):
            if source.fn is self.jit:
                self.generated.append((source.constants[(2,)], threading.get_ident()))
            return stock_make_ir(source, *args, **kwargs)

        def make_cubin(backend, ptx, *args, **kwargs):
            if self.generated and (stored := re.search(r"mov.b32\s+%r\d+, (77\d+);", ptx)):
                self.compiled.append((block := int(stored[1]) - 77000, threading.get_ident()))
                during(block)
            return stock_make_cubin(backend, ptx, *args, **kwargs)

        triton.compiler.ASTSource.make_ir, CUDABackend.make_cubin = make_ir, make_cubin

    def launch(self):
        self.kernel[(1,)](torch.zeros(128, dtype=torch.int32), 3)
        return self.kernel.best_config.kwargs["B"]

    def blocks(self):
        return [block for block, _ in self.generated]

    def timed(self):
        return [config.kwargs["B"] for config in self.timer.timed]


def meeting(count):
    barrier = threading.Barrier(count, timeout=LONG)
    return lambda block: barrier.wait()


@pytest.mark.on_stock("BrokenBarrierError")
def test_the_grid_compiles_at_once_and_is_timed_in_order(tmp_path):
    rig, before = Rig(tmp_path, meeting(4)), threading.active_count()
    assert rig.launch() == 32
    assert rig.timed() == list(BLOCKS)
    assert sorted(rig.blocks()) == list(BLOCKS)
    assert threading.active_count() == before
    assert [kind for kind, _ in rig.events].count("launch") == 5


@pytest.mark.on_stock("BrokenBarrierError")
def test_warmup_compiles_at_once_and_returns_finished_kernels_in_order(tmp_path):
    rig = Rig(tmp_path, meeting(4))
    kernels = rig.kernel.warmup(torch.int32, 3, grid=(1,))
    assert [(type(k).__name__, k.src.constants[(2,)]) for k in kernels] == [("CompiledKernel", b) for b in BLOCKS]
    assert len(rig.compiled) == 4
    assert rig.events == []


@pytest.mark.harmless
@pytest.mark.parametrize("threads", [1, 4])
def test_another_kernel_is_timed_while_one_compiles(tmp_path, threads):
    rig = Rig(tmp_path, pause := Pause(), threads=threads, AUTOPATCH_AUTOTUNE_WAIT=10_000)
    other = triton.autotune(rig.kernel.configs, key=["n"], do_bench=Timer())(triton.jit(store))
    slow = Task(rig.launch)
    with pause:
        on_thread(other[(1,)], torch.zeros(128), 3)
        kernels = [kernel for caches in rig.jit.device_caches.values() for kernel in caches[0].values()]
        assert all(type(kernel).__name__ == "CompiledKernel" for kernel in kernels)
    assert slow.result() == 32


@pytest.mark.on_stock("BrokenBarrierError")
def test_every_compile_is_on_the_callers_device(tmp_path):
    meet, here, seen = meeting(4), threading.local(), []
    rig = Rig(tmp_path, lambda block: (meet(block), seen.append(driver.get_current_target().arch)))
    driver, here.device = triton.runtime.driver.active, 1
    driver.get_current_device = lambda: getattr(here, "device", 0)
    driver.get_current_target = lambda: GPUTarget("cuda", (90, 80)[driver.get_current_device()], 32)
    driver.set_current_device = lambda device: setattr(here, "device", device)
    assert rig.launch() == 32
    assert seen == [80] * 4


@pytest.mark.on_stock("BrokenBarrierError")
def test_code_is_generated_on_the_launching_thread_once_and_for_the_largest_config_first(tmp_path):
    rig, filters = Rig(tmp_path, meeting(4)), list(warnings.filters)
    rig.launch()
    assert rig.generated == [(block, threading.get_ident()) for block in reversed(BLOCKS)]
    assert warnings.filters == filters


def autotuned(function, values, name="B", **options):
    configs = [triton.Config({name: value}) for value in values]
    options.setdefault("do_bench", lambda call, quantiles: (call(), [1.0] * 3)[1])
    return triton.autotune(configs, [], **options)(function)


@pytest.mark.harmless
def test_a_constexpr_function_sees_the_launching_threads_state(tmp_path):
    @triton.constexpr_function
    def mode():
        return 5150 + __import__("torch").is_inference_mode_enabled()

    @triton.jit
    def kernel(out, B: tl.constexpr):
        tl.store(out + tl.arange(0, B), mode())

    Rig(tmp_path)
    with torch.inference_mode():
        autotuned(kernel, BLOCKS)[(1,)](torch.zeros(128, dtype=torch.int32))
    assert ["dense<5151>" in built.asm["ttir"] for built in kernel.device_caches[0][0].values()] == [True] * 4


def not_jitted():
    return 4


def refused(out, B: tl.constexpr):
    if B < 0:
        not_jitted()


def calls(out, F: tl.constexpr):
    F(out, 16)


@pytest.mark.harmless
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("what", ["the kernel", "the kernel, in warmup", "a function in a config"])
def test_what_triton_refuses_to_hash_raises_and_is_never_built(tmp_path, what, rank):
    rig = Rig(tmp_path, RANK=rank, LOCAL_WORLD_SIZE=2)
    if what == "a function in a config":
        kernel = autotuned(triton.jit(calls), [triton.jit(does_nothing), triton.jit(refused)], "F")
    else:
        kernel = autotuned(triton.jit(refused), BLOCKS)
    with pytest.raises(RuntimeError, match="Unsupported function referenced"):
        kernel.warmup(torch.float32, grid=(1,)) if "warmup" in what else kernel[(1,)](torch.zeros(128))
    built = len(list(tmp_path.rglob("*.cubin")))
    assert built == int("config" in what)
    assert rig.events.count(("launch", 77)) == built


def does_nothing(out, B: tl.constexpr):
    pass


@pytest.mark.harmless
@pytest.mark.parametrize("where", ["heuristic", "stage"])
def test_an_error_that_comes_only_once_is_raised_at_its_config(tmp_path, where):
    def fail_once(block, place="stage"):
        if (block, place) == (64, where) and not failed:
            failed.append(block)
            raise OSError("only once")
        return 3

    failed, rig = [], Rig(tmp_path, fail_once)
    rig.kernel.fn = triton.heuristics({"n": lambda arguments: fail_once(arguments["B"], "heuristic")})(rig.jit)
    with pytest.raises(OSError, match="only once"):
        rig.kernel[(1,)](torch.zeros(128, dtype=torch.int32))
    assert rig.timed() == [16, 32]


@pytest.mark.harmless
def test_a_heuristic_may_need_its_configs_hook(tmp_path):
    rig, prepared = Rig(tmp_path), {}
    for config in rig.kernel.configs:
        config.pre_hook = lambda arguments: prepared.update({arguments["B"]: 3})
    rig.kernel.fn = triton.heuristics({"n": lambda arguments: prepared[arguments["B"]]})(rig.jit)
    rig.kernel[(1,)](torch.zeros(128, dtype=torch.int32))
    assert rig.timed() == list(BLOCKS)


@pytest.mark.harmless
@pytest.mark.parametrize("way", ["do_bench", "_bench", "triton.testing.do_bench"])
def test_configs_that_are_never_launched_are_not_compiled(tmp_path, way):
    def stub(call, quantiles):
        return [1.0] * 3

    class FirstOnly(triton.runtime.Autotuner):
        def _bench(self, *args, config, **kwargs):
            return super()._bench(*args, config=config, **kwargs) if config is self.configs[0] else [99.0] * 3

    rig = Rig(tmp_path)
    if way == "_bench":
        rig.kernel.__class__ = FirstOnly
    else:
        rig.kernel._do_bench, triton.testing.do_bench = stub if way == "do_bench" else None, stub
        triton.runtime.driver.active.get_benchmarker = lambda: triton.testing.do_bench
    assert rig.launch() == 16
    assert rig.blocks() == [16]


@pytest.mark.on_stock("BrokenBarrierError")
def test_a_post_compile_hook_hears_of_each_config_when_stock_would_tell_it(tmp_path):
    rig, heard = Rig(tmp_path, meeting(4)), []
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: heard.append((len(rig.timed()), threading.get_ident()))
    rig.launch()
    assert heard == [(timed, threading.get_ident()) for timed in range(4)]


@pytest.mark.harmless
def test_errors_are_stocks(tmp_path):
    rig = Rig(tmp_path, blocks=(1, 16, 32))
    assert rig.launch() == 32
    assert rig.kernel.configs_timings[rig.kernel.configs[0]][0] == float("inf")
    assert sorted(rig.blocks()) == [1, 16, 32]
    rig = Rig(tmp_path, blocks=(16, 24, 32))
    with pytest.raises(triton.CompilationError, match="power of 2"):
        rig.launch()
    assert rig.timed() == [16]


def set_knob(group, name, value=lambda **_: None):
    return lambda rig: setattr(getattr(triton.knobs, group), name, value)


WATCHERS = {
    "cache hook": set_knob("runtime", "jit_cache_hook"),
    "cache manager": set_knob("cache", "manager_class", triton.runtime.cache.FileCacheManager),
    "listener": set_knob("compilation", "listener"),
    "pre-run hook": lambda rig: rig.jit.add_pre_run_hook(lambda *args, **kwargs: None),
    "dump": lambda rig: os.environ.update(TRITON_REPRODUCER_PATH=os.environ["TRITON_CACHE_DIR"] + "/dump"),
    "one thread": lambda rig: restart(AUTOPATCH_COMPILE_THREADS=1),
}


@pytest.mark.harmless
@pytest.mark.parametrize("watcher", WATCHERS)
def test_it_is_stocks_way_when_someone_watches(tmp_path, watcher):
    timed_before = []
    rig = Rig(tmp_path, lambda block: timed_before.append(len(rig.timed())))
    WATCHERS[watcher](rig)
    assert rig.launch() == 32
    assert timed_before == [0, 1, 2, 3]
    assert rig.compiled == [(block, threading.get_ident()) for block in BLOCKS]


@pytest.mark.parametrize(("watcher", "why"), [("listener", "knobs.compilation.listener"), ("one thread", "THREADS=1")])
def test_the_report_says_why_a_grid_compiled_serially(tmp_path, watcher, why):
    rig = Rig(tmp_path)
    rig.launch()
    assert autopatch.report()["serial_compiles"] == []
    WATCHERS[watcher](rig), rig.kernel[(1,)](torch.zeros(128), 3)
    assert [(row["kernel"], why in row["reason"]) for row in autopatch.report()["serial_compiles"]] == [
        ("test_parallel.store", True)
    ]


def test_a_long_tuning_speaks_while_it_compiles_and_while_it_times(tmp_path, caplog):
    progress.FIRST_AFTER = progress.THEN_EVERY = 0
    Rig(tmp_path).launch()
    said = [message.partition(" s: ") for message in messages(caplog)]
    assert all("tuning test_parallel.store" in start for start, _, _ in said)
    assert {"4 of 4 configs compiled", "1 of 4 configs timed"} <= {done for _, _, done in said}


@pytest.mark.parametrize(("seconds_for_a_config", "lines"), [pytest.param(0.2, 0, marks=pytest.mark.harmless), (4, 3)])
def test_a_tuning_speaks_after_ten_seconds_and_then_once_a_minute(seconds_for_a_config, lines, caplog):
    kernel = tuned(blocks=range(40))
    progress.time = SimpleNamespace(monotonic=lambda: seconds_for_a_config * len(kernel.timed))
    kernel.run(None, 1)
    assert [message.partition(" s: ")[2] for message in messages(caplog)] == [
        f"{done} of 40 configs timed" for done in (3, 18, 33)[:lines]
    ]


@pytest.mark.harmless
def test_the_users_own_async_mode_does_the_compiling(tmp_path):
    rig = Rig(tmp_path)
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        assert rig.launch() == 32
        assert rig.compiled == [(block, pool.submit(threading.get_ident).result()) for block in BLOCKS]


@pytest.mark.parametrize("way", ["pin", "first", "peer", pytest.param("result cache", marks=pytest.mark.harmless)])
def test_a_known_winner_compiles_one_config(tmp_path, way):
    variables = {"first": {"AUTOPATCH_UNPINNED": "first"}, "peer": {"AUTOPATCH_STORE": f"file://{tmp_path}/store"}}
    options = {"cache_results": way == "result cache"}

    def rig(**more):
        return Rig(tmp_path, options=options, **variables.get(way, {}), **more)

    fork(lambda: rig().launch())()
    later = rig(TRITON_ALWAYS_COMPILE=1)
    if way == "pin":
        autopatch.pin(later.kernel, B=32)
    assert [later.launch()] == later.blocks()
    assert later.timed() == []


@pytest.mark.parametrize("moment", [128, 16], ids=["while asking ahead", "while waiting"])
def test_ctrl_c_ends_the_pool_and_the_next_launch_works(moment, tmp_path):
    def during(block):
        if block == moment and not interrupted and threading.current_thread() is not threading.main_thread():
            interrupted.append(block)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    interrupted, before = [], threading.active_count()
    rig = Rig(tmp_path, during, threads=2)
    with pytest.raises(KeyboardInterrupt):
        rig.launch()
    assert threading.active_count() == before
    assert rig.launch() == 32


@pytest.mark.harmless
def test_a_fork_during_another_threads_compiles_can_tune(tmp_path):
    pause, parent = Pause(), os.getpid()
    rig = Rig(tmp_path, lambda block: os.getpid() == parent and pause(), blocks=(1, 32), threads=2)
    task = Task(rig.launch)
    with pause:
        assert fork(rig.launch)() == 32
    assert task.result() == 32


def test_ranks_that_share_a_folder_start_at_different_places(tmp_path):
    def order(rank, mode):
        rig = Rig(tmp_path / mode / str(rank), threads="", RANK=rank, LOCAL_WORLD_SIZE=4, AUTOPATCH_RANKS=mode)
        os.sched_getaffinity = lambda pid: range(4)
        assert rig.launch() == 32
        assert rig.timed() == list(BLOCKS)
        return rig.blocks()[0]

    assert [fork(order, *case)() for case in ((1, "off"), (6, "off"), (1, "mpmd"))] == [32, 64, 128]


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("affinity", "files", "variables", "threads"),
    [
        (6, {"cpu.max": "max 100000"}, {}, 6),
        (200, {}, {}, compile_threads.MOST_THREADS),
        (64, {"cpu.max": "250000 100000"}, {}, 3),
        (64, {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, {}, 4),
        (64, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, {}, 2),
        (8, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 8),
        (64, {f"cpu,cpuacct/job/cpu.cfs_{n}_us": t for n, t in (("quota", "300"), ("period", "100"))}, {}, 3),
        (16, {}, {"RANK": "9", "WORLD_SIZE": "64", "LOCAL_WORLD_SIZE": "4"}, 4),
        (96, {}, {"SLURM_PROCID": "9", "SLURM_STEP_TASKS_PER_NODE": "12(x8)"}, 8),
        (96, {}, {"SLURM_PROCID": "9", "SLURM_STEP_TASKS_PER_NODE": "48(x2),8,24", "SLURM_NODEID": "2"}, 12),
        (96, {"cpu.max": "800000 100000"}, {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 1),
        # Bound by srun, by Intel MPI, and as one pod for each rank.
        (12, {}, {"SLURM_PROCID": "3", "SLURM_STEP_TASKS_PER_NODE": "8"}, 12),
        (12, {}, {"PMI_RANK": "3", "MPI_LOCALNRANKS": "8"}, 12),
        (96, {"cpu.max": "1200000 100000"}, {"RANK": "3", "WORLD_SIZE": "8"}, 12),
    ],
)
def test_the_default_pool_on_a_host_with_96_cpus(tmp_path, affinity, files, variables, threads):
    for name, text in {"own": "4:cpu,cpuacct:/job/step\n0::/job/step\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cpus._CGROUPS, cpus._OWN_CGROUPS = tmp_path, tmp_path / "own"
    os.sched_getaffinity, os.cpu_count = lambda _: range(affinity), lambda: 96
    os.environ.update(variables)
    assert compile_threads.in_process() == threads


@pytest.mark.on_stock("BrokenBarrierError")
def test_triton_hashes_itself_while_its_driver_is_built(tmp_path):
    def first_use(function):
        calls = []
        return lambda *args: (calls or calls.append(both.wait()), function(*args))[1]

    rig, both, driver = Rig(tmp_path), threading.Barrier(2, timeout=5), triton.runtime.driver
    stub = driver.active
    stub.get_current_device = first_use(stub.get_current_device)
    triton.runtime.cache.triton_key = first_use(triton.runtime.cache.triton_key)
    assert rig.launch() == 32


def test_threads_that_launch_their_first_kernels_together_hash_triton_once(tmp_path):
    @functools.cache
    def triton_key():
        hashings.append(None)
        return pause(stock_key())

    first, second = Rig(tmp_path), triton.autotune([triton.Config({"B": b}) for b in BLOCKS], ["n"], do_bench=Timer())
    hashings, pause, stock_key = [], Pause(), triton.runtime.cache.triton_key
    triton.runtime.cache.triton_key = triton_key
    launches = [Task(first.launch)]
    with pause:
        launches.append(Task(second(triton.jit(store))[(1,)], torch.zeros(128, dtype=torch.int32), 3).until_blocked())
    assert [launch.exception() for launch in launches] == [None, None]
    assert len(hashings) == 1


def test_compile_threads_are_daemons_with_a_stack_as_large_as_the_main_threads(tmp_path):
    def look(block):
        libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
        libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        seen.add((threading.current_thread().daemon, size.value >= 64 * 2**20))

    seen = set()
    resource.setrlimit(resource.RLIMIT_STACK, (64 * 2**20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    threading.stack_size(2**20)
    Rig(tmp_path, look).launch()
    assert seen == {(True, True)}
    assert threading.stack_size() == 2**20


@pytest.mark.harmless
def test_compile_threads_touch_no_other_device(tmp_path):
    def set_device(device):
        touched.add(device)
        thread.device = device

    def get_device():
        hasattr(thread, "device") or set_device(0)
        return thread.device

    rig, touched, thread = Rig(tmp_path), set(), threading.local()
    vars(triton.runtime.driver.active).update(get_current_device=get_device, set_current_device=set_device)
    set_device(1)
    rig.launch()
    assert touched == {1}


@pytest.mark.skipif(TRITON >= (3, 9), reason="AMD's compiles race only before Triton 3.9")
@pytest.mark.on_stock("list index out of range")
def test_a_grid_for_amd_compiles_serially(tmp_path):
    rig = Rig(tmp_path, blocks=(16, 32))
    triton.runtime.driver.active.get_current_target = lambda: GPUTarget("hip", "gfx942", 64)
    rig.launch()
    assert "AMD" in autopatch.report()["serial_compiles"][0]["reason"]
