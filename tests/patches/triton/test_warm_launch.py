"""The warm path: no lock, and exactly what stock Triton would do."""

import collections
import random
import sys

import numpy
import pytest
import torch
import triton
from support import Pause, Task, on_thread, restart, states
from torch_support import PythonKernel, Timer, tuned

import autopatch

NAMES = ["x", "y", "n", "m"]
VALUES = [
    *(torch.ones(1, dtype=dtype) for dtype in (torch.float32, torch.float16)),
    *(numpy.float32(1), numpy.int64(1), 1, 1.0, True, 2, None, "text", (1, 2), torch.float16),
    *(type("Wrapper", (), {"dtype": dtype}) for dtype in (triton.language.float8e5, None, "y", ["unhashable"])),
]


class Spy(PythonKernel):
    def __init__(self, log):
        super().__init__(lambda x, y, n, m, B: None)
        self.log = log

    def run(self, *args, **kwargs):
        self.log.append(("launch", repr(args), repr(kwargs)))
        return len(self.log)


class OwnKwargs(triton.Config):
    def all_kwargs(self):
        return {**super().all_kwargs(), "extra": 1}


def random_config(rng, log):
    def hook(arguments):
        log.append(("pre_hook", repr(arguments)))

    kind = rng.choice([triton.Config, triton.Config, OwnKwargs])
    return kind({"B": rng.randrange(100)}, num_warps=rng.choice([2, 4]), pre_hook=rng.choice([None, hook]))


def meddle(rng, tuner, log):
    change = rng.randrange(8)
    if change == 0:
        tuner.cache.clear()
    elif change == 1:
        tuner.cache = rng.choice([dict, collections.OrderedDict])(tuner.cache)
    elif change == 2:
        tuner.configs = [random_config(rng, log) for _ in range(rng.randint(1, 3))]
    elif change == 3:
        rng.choice(tuner.configs).kwargs["B"] = rng.randrange(100)
    elif change == 4:
        rng.choice(tuner.configs).num_warps = rng.choice([1, 8])
    elif change == 5:
        tuner.keys.append(rng.choice(NAMES))
    elif change == 6:
        tuner.keys = rng.sample(NAMES, 1)
    elif tuner.cache:
        tuner.cache[rng.choice(list(tuner.cache))] = random_config(rng, log)


def play(seed):
    """All that a kernel, its hooks and its user can see of a random series of launches and changes."""
    rng, log = random.Random(seed), []

    def bench(call, quantiles):
        log.append("timed")
        return [rng.random()] * 3

    def heuristic(arguments):
        log.append(("heuristic", repr(arguments), repr(tuner.nargs)))
        return 3

    inner = rng.choice([lambda kernel: kernel, triton.heuristics({"H": heuristic})])(Spy(log))
    keys = rng.sample([*NAMES, "B"], rng.randint(0, 3))
    tuner = triton.autotune([random_config(rng, log) for _ in range(3)], keys, do_bench=bench)(inner)
    argument_sets = [{name: rng.choice(VALUES) for name in NAMES} for _ in range(3)]
    for _ in range(60):
        if rng.random() < 0.15:
            meddle(rng, tuner, log)
        arguments, count = rng.choice(argument_sets), rng.randint(0, 4)
        by_name = rng.sample(NAMES[count:], max(0, 4 - count - (rng.random() < 0.2)))
        kwargs = {name: arguments[name] for name in by_name} | rng.choice([{}, {}, {"option": VALUES[1]}])
        result = tuner[(1,)](*(arguments[name] for name in NAMES[:count]), **kwargs)
        log.append((result, str(tuner.best_config), tuner.nargs, repr(list(tuner.cache))))
    return log


@pytest.mark.slow
def test_it_does_exactly_what_stock_does():
    assert states()["autotune-fast-path"] == "applied"
    ours = [play(seed) for seed in range(60)]
    autopatch.uninstall()
    for seed, log in enumerate(ours):
        assert log == play(seed), seed


@pytest.mark.harmless
@pytest.mark.parametrize("blocks", [(16, 32), (32,)])
@pytest.mark.parametrize("triton_is", ["stock", "untested", "wrapped first"])
def test_a_warm_launch_does_not_wait_for_a_tuning(blocks, triton_is):
    autopatch.uninstall()
    if triton_is == "untested":
        triton.__version__ = "3.99.0"
    elif triton_is == "wrapped first":
        triton.runtime.Autotuner.run = lambda *args, run=triton.runtime.Autotuner.run: run(*args)
    restart(AUTOPATCH_AUTOTUNE_WAIT=10_000)
    pause, warm = Pause(), tuned(blocks=blocks)
    warm.run(None, 1)
    cold = Task(tuned(lambda x, n, B: pause(B)).run, None, 1)
    with pause:
        assert on_thread(warm.run, None, 1) == 32
    assert cold.result() == 32


def test_a_warm_launch_only_looks_up_its_config_and_calls_the_kernel():
    kernel, called = tuned(), []
    kernel.run(None, n=1), kernel.run(None, n=1)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    kernel.run(None, n=1)
    sys.setprofile(None)
    assert [name for name in called if not name.startswith("<")] == ["run", "look_up", "launch", "run", "block_size"]


@pytest.mark.on_stock("serialized")
def test_a_subclass_that_fills_the_cache_itself_as_fla_does():
    class Prefilled(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.cache.setdefault((1,), self.configs[0])
            return super().run(*args, **kwargs)

    timer, base = Timer(), tuned()
    kernel = Prefilled(base.fn, base.arg_names, base.configs, ["n"], None, None, do_bench=timer)
    assert kernel.run(None, 1) == 16
    assert len(timer.timed) == 0
    assert kernel.run(None, 2) == 32
    assert triton.runtime.Autotuner.run.serialized is True
