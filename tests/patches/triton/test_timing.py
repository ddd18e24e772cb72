"""Triton's default benchmarker and `quick-timing`, on a simulated GPU whose clock only launches move."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import triton
from support import Pause, Task, restart
from torch_support import PythonKernel, fake_gpu

import autopatch
from autopatch.patches.triton import timing


class Gpu:
    """`milliseconds(B)` is what one launch takes."""

    def __init__(self, milliseconds):
        self.now, self.launches, self.is_capturing, self.milliseconds = 0.0, [], False, milliseconds
        fake_gpu()
        device = SimpleNamespace(
            Event=self.event, synchronize=int, is_current_stream_capturing=lambda: self.is_capturing
        )
        vars(triton.runtime.driver.active).update(
            get_benchmarker=lambda: triton.testing.do_bench,
            get_device_interface=lambda: device,
            get_empty_cache_for_benchmark=list,
            clear_cache=lambda cache: self.spend(0.07),
        )

    def spend(self, milliseconds):
        self.now += milliseconds

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: end.at - event.at)
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def kernel(self, blocks=range(12), **options):
        def body(x, n, B):
            self.spend(self.milliseconds(B))
            self.launches.append(B)
            return B if x is None else x.add_(1)

        return triton.autotune([triton.Config({"B": b}) for b in blocks], ["n"], **options)(PythonKernel(body))


def tune(milliseconds, disable="", **options):
    restart(AUTOPATCH_DISABLE=disable)
    gpu = Gpu(milliseconds)
    gpu.winner = gpu.kernel(**options).run(None, 1)
    return gpu


@pytest.mark.parametrize("fastest", [0.005, 0.05, 0.3])
def test_a_tenth_of_the_time_finds_the_same_winner(fastest):
    def milliseconds(block):
        return fastest * (1 + 0.08 * abs(block - 7))

    stock, ours = tune(milliseconds, "quick-timing"), tune(milliseconds)
    assert stock.winner == 7
    assert ours.winner == 7
    assert ours.now < 0.1 * stock.now


@pytest.mark.harmless
@pytest.mark.parametrize("fastest", [5, 40, 500])
@pytest.mark.parametrize("count", [2, 12])
def test_a_long_kernel_takes_no_longer_than_on_stock(fastest, count):
    stock, ours = (tune(lambda block: fastest, disable, blocks=range(count)) for disable in ("quick-timing", ""))
    assert ours.now <= stock.now * 1.001


@pytest.mark.parametrize("seed", range(5))
def test_the_leaders_are_told_apart_under_noise_and_on_a_gpu_that_slows_down(seed):
    def milliseconds(block):
        heat = min(len(gpu.launches), 80) / 500  # so the first configs seem the fastest
        return (0.95 if block == 9 else 1 if block % 3 == 0 else 1.4) * (1 + heat) * rng.uniform(1, 1.04)

    gpu, rng = Gpu(milliseconds), random.Random(seed)
    assert gpu.kernel().run(None, 1) == 9
    assert len(gpu.launches) < 200


@pytest.mark.harmless
def test_hooks_restores_failures_and_timings_are_as_on_stock():
    def milliseconds(block):
        if block in (0, 11):
            raise triton.OutOfResources(2, 1, "shared memory")
        return 1 + block / 100

    gpu, hooked = Gpu(milliseconds), []
    kernel = gpu.kernel(restore_value=["x"])
    for config in kernel.configs[1:-1]:
        config.pre_hook = lambda arguments: hooked.append(arguments["B"])
    assert kernel.run(torch.full((1,), 10.0), 1) == 11
    assert hooked == gpu.launches
    assert list(kernel.configs_timings) == kernel.configs
    expected = [[math.inf if block in (0, 11) else 1 + block / 100] * 3 for block in range(12)]
    assert list(kernel.configs_timings.values()) == list(map(pytest.approx, expected))
    assert gpu.kernel(reset_to_zero=["x"]).run(torch.full((1,), 10.0), 1) == 1


@pytest.mark.harmless
@pytest.mark.filterwarnings("ignore:warmup, rep")
@pytest.mark.parametrize(
    "own", [{"rep": 7}, {"warmup": 3}, {"do_bench": lambda f, **k: triton.testing.do_bench(f, **k)}]
)
def test_the_users_own_benchmarker_keeps_its_meaning(own):
    assert tune(lambda block: 1, **own).launches == tune(lambda block: 1, "quick-timing", **own).launches


@pytest.mark.parametrize("patience", [10_000, pytest.param(0.01, marks=pytest.mark.harmless)])
def test_a_timing_waits_for_our_compiles_but_not_for_long(patience):
    gpu, pause, timing.LONGEST_WAIT = Gpu(lambda block: 1 + block), Pause(), patience
    Task(timing.run_compiles, pause)
    with pause:
        task = Task(gpu.kernel().run, None, 1).until_blocked()
        assert gpu.launches == [] if patience > 1 else task.result() == 0
    assert task.result() == 0


@pytest.mark.parametrize("options", [{}, {"do_bench": lambda f, **k: triton.testing.do_bench(f, **k)}])
def test_a_new_key_in_a_capture_raises_before_any_launch(options):
    gpu = Gpu(lambda block: 1 + block)
    kernel, gpu.is_capturing = gpu.kernel(**options), True
    with pytest.raises(
        autopatch.AutopatchError, match=r"body has not been tuned for the key \{'n': 77\}.*before the capt"
    ):
        kernel.run(None, 77)
    gpu.is_capturing = False
    assert gpu.launches[:] == []
    assert kernel.run(None, 77) == 0


@pytest.mark.parametrize(
    "way", ["pin", "first", "pruned to one", pytest.param("no launch", marks=pytest.mark.harmless)]
)
def test_what_needs_no_timing_works_in_a_capture(way):
    restart(AUTOPATCH_UNPINNED="first" if way == "first" else "tune")
    options = {
        "pruned to one": {"prune_configs_by": {"early_config_prune": lambda configs, *_, **__: configs[:1]}},
        "no launch": {"do_bench": lambda call, quantiles: [1.0] * 3},
    }
    gpu = Gpu(lambda block: 1)
    kernel, gpu.is_capturing = gpu.kernel(**options.get(way, {})), True
    if way == "pin":
        autopatch.pin(kernel, B=0)
    assert kernel.run(None, 1) == 0
    assert gpu.launches == [0]


@pytest.mark.harmless
@pytest.mark.parametrize("slows_down_at", [10, 25, 40])
def test_each_reported_time_was_measured_though_the_gpu_slows_down(slows_down_at):
    def milliseconds(block):
        took.setdefault(block, []).append((1, 1.1, 1.5)[block] * (1 + (len(gpu.launches) >= slows_down_at)))
        return took[block][-1]

    gpu, took = Gpu(milliseconds), {}
    kernel = gpu.kernel(range(3))
    kernel.run(None, 1)
    for block, (median, *_) in enumerate(kernel.configs_timings.values()):
        assert min(abs(median - time) for time in (*took[block], 1.5 * min(took[block]))) < 1e-6


@pytest.mark.parametrize("fits", [pytest.param(True, marks=pytest.mark.harmless), False])
@pytest.mark.on_stock("OutOfMemoryError")
def test_the_flush_buffer_is_stocks_unless_that_does_not_fit(fits):
    def stocks_buffer():
        if not fits:
            raise torch.OutOfMemoryError
        return torch.empty(2**28, dtype=torch.int8, device="meta")

    gpu, sizes = Gpu(lambda block: 1 + block), set()
    driver = triton.runtime.driver.active
    driver.get_device_interface().get_device_properties = lambda _: SimpleNamespace(L2_cache_size=2**22)
    vars(driver).update(
        get_empty_cache_for_benchmark=stocks_buffer,
        get_active_torch_device=lambda: "meta",
        clear_cache=lambda buffer: sizes.add(buffer.nbytes),
    )
    assert gpu.kernel().run(None, 1) == 0
    assert sizes == {2**28 if fits else 2**27}
