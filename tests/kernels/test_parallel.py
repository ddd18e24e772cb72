"""A cold kernel's grid compiles in parallel: Triton's real JIT and compiler, over a driver that needs no GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from support import LONG, Pause, Task, fork, on_thread, restart
from torch_support import TRITON, Timer, fake_gpu
from triton.backends.compiler import GPUTarget

import autopatch
from autopatch.core import cpus
from autopatch.kernels import parallel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 cannot hand a compile over")]
BLOCKS = (16, 32, 64, 128)


def store(out, n, B: tl.constexpr):
    tl.static_assert(B != 1)
    tl.store(out + tl.arange(0, B), B)


class Rig:
    """`during(B)` is called in each compile that is not in the cache folder."""

    def __init__(self, folder, during=lambda block: None, blocks=BLOCKS, threads=4, options=(), **variables):
        restart(**{"TRITON_CACHE_DIR": folder, "AUTOPATCH_COMPILE_THREADS": threads, **variables})
        self.events, self.compiled, self.timer = fake_gpu(), [], Timer()
        self.jit, stock = triton.jit(store), triton.compiler.ASTSource.make_ir
        configs = [triton.Config({"B": block}) for block in blocks]
        self.kernel = triton.autotune(configs, key=["n"], do_bench=self.timer, **dict(options))(self.jit)

        def make_ir(source, *args, **kwargs):
            if source.fn is self.jit:
                self.compiled.append((block := source.constants[(2,)], threading.get_ident()))
                during(block)
            return stock(source, *args, **kwargs)

        triton.compiler.ASTSource.make_ir = make_ir

    def launch(self):
        self.kernel[(1,)](torch.zeros(128), 3)
        return self.kernel.best_config.kwargs["B"]

    def blocks(self):
        return [block for block, _ in self.compiled]

    def timed(self):
        return [config.kwargs["B"] for config in self.timer.timed]


def meeting(count):
    barrier = threading.Barrier(count, timeout=LONG)
    return lambda block: barrier.wait()


def test_the_grid_compiles_at_once_and_is_timed_in_order(tmp_path):
    rig, before = Rig(tmp_path, meeting(4)), threading.active_count()
    assert (rig.launch(), rig.timed(), sorted(rig.blocks())) == (32, list(BLOCKS), list(BLOCKS))
    assert (threading.active_count(), [kind for kind, _ in rig.events].count("launch")) == (before, 5)


def test_warmup_compiles_at_once_and_returns_finished_kernels_in_order(tmp_path):
    rig = Rig(tmp_path, meeting(4))
    kernels = rig.kernel.warmup(torch.float32, 3, grid=(1,))
    assert [(type(k).__name__, k.src.constants[(2,)]) for k in kernels] == [("CompiledKernel", b) for b in BLOCKS]
    assert (len(rig.compiled), rig.events) == (4, [])


@pytest.mark.harmless
@pytest.mark.parametrize("threads", [1, 4])
def test_another_kernel_is_timed_while_one_compiles(tmp_path, threads):
    rig = Rig(tmp_path, pause := Pause(), threads=threads, AUTOPATCH_AUTOTUNE_WAIT=10_000)
    other = triton.autotune(rig.kernel.configs, key=["n"], do_bench=Timer())(triton.jit(store))
    slow = Task(rig.launch)
    with pause:
        on_thread(other[(1,)], torch.zeros(128, dtype=torch.int32), 3)
        kernels = [kernel for caches in rig.jit.device_caches.values() for kernel in caches[0].values()]
        assert all(type(kernel).__name__ == "CompiledKernel" for kernel in kernels)
    assert slow.result() == 32


@pytest.mark.parametrize("can_be_set", [True, pytest.param(False, marks=pytest.mark.harmless)])
def test_every_compile_is_on_the_callers_device(tmp_path, can_be_set):
    meet, here, seen = meeting(4 if can_be_set else 1), threading.local(), []
    rig, driver = Rig(tmp_path, lambda block: (meet(block), seen.append(driver.get_current_target().arch))), None
    driver, here.device = triton.runtime.driver.active, 1
    driver.get_current_device = lambda: getattr(here, "device", 0)
    driver.get_current_target = lambda: GPUTarget("cuda", (90, 80)[driver.get_current_device()], 32)
    if can_be_set:
        driver.set_current_device = lambda device: setattr(here, "device", device)
    assert (rig.launch(), seen) == (32, [80] * 4)


@pytest.mark.harmless
def test_errors_are_stocks(tmp_path):
    rig = Rig(tmp_path, blocks=(1, 16, 32))
    assert (rig.launch(), rig.kernel.configs_timings[rig.kernel.configs[0]][0]) == (32, float("inf"))
    assert sorted(rig.blocks()) == [1, 16, 32]
    rig = Rig(tmp_path, blocks=(16, 24, 32))
    with pytest.raises(triton.CompilationError, match="power of 2"):
        rig.launch()
    assert rig.timed() == [16]


def set_knob(group, name, value=lambda **_: None):
    return lambda rig: setattr(getattr(triton.knobs, group), name, value)


WATCHERS = {
    "cache hook": set_knob("runtime", "jit_cache_hook"),
    "post hook": set_knob("runtime", "jit_post_compile_hook"),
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
    assert (rig.launch(), timed_before) == (32, [0, 1, 2, 3])
    assert rig.compiled == [(block, threading.get_ident()) for block in BLOCKS]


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
    assert ([later.launch()], later.timed()) == (later.blocks(), [])


def test_ctrl_c_ends_the_pool_and_the_next_launch_works(tmp_path):
    def during(block):
        if not interrupted:
            meet(block)
            if threading.get_ident() == caller:
                interrupted.append(block)
                raise KeyboardInterrupt

    meet, interrupted, caller, before = meeting(2), [], threading.get_ident(), threading.active_count()
    rig = Rig(tmp_path, during, threads=2)
    with pytest.raises(KeyboardInterrupt):
        rig.launch()
    assert (threading.active_count(), rig.launch()) == (before, 32)


@pytest.mark.harmless
def test_a_fork_during_another_threads_compiles_can_tune(tmp_path):
    pause, parent = Pause(), os.getpid()
    rig = Rig(tmp_path, lambda block: os.getpid() == parent and pause(), blocks=(1, 32), threads=1)
    task = Task(rig.launch)
    with pause:
        assert fork(rig.launch)() == 32
    assert task.result() == 32


def test_ranks_that_share_a_folder_start_at_different_places(tmp_path):
    def order(rank, mode):
        rig = Rig(tmp_path / mode / str(rank), threads="", RANK=rank, LOCAL_WORLD_SIZE=4, AUTOPATCH_RANKS=mode)
        parallel.usable_cpus = lambda: 4
        assert (rig.launch(), rig.timed()) == (32, list(BLOCKS))
        return rig.blocks()[0]

    assert [fork(order, *case)() for case in ((1, "off"), (6, "off"), (1, "mpmd"))] == [32, 64, 16]


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("affinity", "files", "variables", "threads"),
    [
        (6, {"cpu.max": "max 100000"}, {}, 6),
        (200, {}, {}, parallel.MOST_THREADS),
        (64, {"cpu.max": "250000 100000"}, {}, 3),
        (64, {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, {}, 4),
        (64, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, {}, 2),
        (8, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 8),
        (16, {}, {"RANK": "9", "WORLD_SIZE": "64", "LOCAL_WORLD_SIZE": "4"}, 4),
        (16, {}, {"SLURM_PROCID": "9", "SLURM_STEP_TASKS_PER_NODE": "2(x8)"}, 8),
        (2, {}, {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 1),
    ],
)
def test_the_default_pool(tmp_path, affinity, files, variables, threads):
    for name, text in {"own": "0::/job/step\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cpus._CGROUPS, cpus._OWN_CGROUPS, os.sched_getaffinity = tmp_path, tmp_path / "own", lambda _: range(affinity)
    os.environ.update(variables)
    assert parallel._pool_size() == threads
