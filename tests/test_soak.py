"""Load and memory: `pytest -m soak`. The alarm in conftest.py is the deadlock watchdog, and prints every stack."""

import collections
import gc
import itertools
import os
import random
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import LONGEST_PROCESS, Task, fork, on_thread, restart
from torch._dynamo import config
from torch_support import TORCH, new_function, per_context, tuned

pytestmark = pytest.mark.soak
SECONDS = float(os.environ.get("SOAK_SECONDS", 300))
ONE_FORK = threading.Lock()  # filelock, which torch uses, raises if two threads fork at the same moment


def read():
    return config.repro_level


class Client:
    """Each method does one thing and checks its outcome."""

    def __init__(self, seed, world):
        self.rng, self.world = random.Random(seed), world
        self.numbers = itertools.count(1_000_000 * (seed + 1))

    def assign(self):
        config.repro_level = value = next(self.numbers)
        assert read() == on_thread(read) == value

    def patch(self):
        before = read()
        with config.patch(repro_level=(value := next(self.numbers))):
            task = self.world["pool"].submit(read)
        assert task.result() == value
        assert read() == before

    def see_the_main_thread(self):
        least = self.world["limit"]
        assert config.recompile_limit >= least

    def compile(self):
        size, value = self.rng.randrange(2, 5), float(self.rng.randrange(1000))
        assert self.world["function"](torch.full((size,), value)).tolist() == [value + 1] * size

    def tune(self):
        x = torch.tensor(value := float(self.rng.randrange(1000)))
        assert self.world["kernel"].run(x, self.rng.randrange(20)) == value + 1

    def stance(self):
        with torch.compiler.set_stance("force_eager"):
            assert on_thread(lambda: torch._dynamo.eval_frame._stance.stance) == "force_eager"

    def draw(self):
        number = random.random()
        assert number not in self.world["drawn"]
        self.world["drawn"].add(number)

    def reset(self):
        if self.rng.random() < 0.002:
            torch.compiler.reset()

    def fork(self):
        if self.rng.random() < 0.01:
            with ONE_FORK:
                result = fork(lambda: (read(), tuned().run(None, 1), bool(config.get_hash())))
            assert result() == (read(), 32, True)


# Up to torch 2.11 a worker's assignments and patches are process-wide.
STEPS = [name for name in vars(Client) if name[0] != "_" and (TORCH >= (2, 12) or name not in ("assign", "patch"))]


def test_sixty_four_threads():
    def renew():
        world["function"] = torch.compile(new_function(), backend="aot_eager", dynamic=False)
        world["kernel"] = tuned(lambda x, n, B: x.add_(1), restore_value=["x"])
        config.recompile_limit = world["limit"] + 1
        world["limit"] += 1

    def work(seed):
        client, done = Client(seed, world), collections.Counter()
        while time.monotonic() < deadline:
            step = client.rng.choice(STEPS)
            getattr(client, step)()
            done[step] += 1
        return done

    world, deadline = {"pool": ThreadPoolExecutor(8), "limit": 8, "drawn": set()}, time.monotonic() + SECONDS
    restart(AUTOPATCH_ENABLE="keep-random-streams")
    renew()
    sys.setswitchinterval(1e-5)
    tasks = [Task(work, seed) for seed in range(64)]
    while time.monotonic() < deadline and not any(task.done() for task in tasks):
        time.sleep(5)  # paces the load; no outcome rests on it
        renew()
    total = sum((task.result(LONGEST_PROCESS) for task in tasks), collections.Counter())
    print(dict(total), "new functions:", world["limit"] - 8, file=sys.stderr)
    assert len(total) == len(STEPS)
    assert torch._dynamo.eval_frame._stance.stance == "default"


def live_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def assert_flat(before, after):
    print("growth in bytes:", after - before, file=sys.stderr)
    assert after - before < 200_000


def assert_steps_are_flat(step, count):
    """Each step runs inside a patch of `repro_level`, and gets its value."""
    # The patches are reused, because stock torch keeps about 200 bytes for each new one that a thread enters.
    patches = itertools.cycle([(value, config.patch(repro_level=value)) for value in range(10)])
    tracemalloc.start()
    sizes = []
    for repeat in (count // 10, count):  # the first round fills the bounded tables
        for value, patch in itertools.islice(patches, repeat):
            with patch:
                step(value)
        sizes.append(live_bytes())
    assert_flat(*sizes)


@per_context
def test_memory_is_flat_over_short_threads():
    def step(value):
        assert on_thread(lambda: (setattr(config, "recompile_limit", 9), read())[1]) == value

    assert_steps_are_flat(step, 100_000)


@per_context
def test_memory_is_flat_over_a_million_pool_tasks():
    def step(value):
        assert set(pool.map(lambda _: read(), range(1000))) == {value}

    pool = ThreadPoolExecutor(2)
    assert_steps_are_flat(step, 1000)


@per_context
def test_memory_is_flat_along_a_chain_of_threads():
    def link(left, ended):
        seen.add(read() - left)
        config.repro_level = left - 1
        with config.patch(verbose=True):
            if left:
                threading.Thread(target=link, args=(left - 1, ended)).start()
                return
        sizes.append(live_bytes())  # while the last link holds all that it inherited
        ended.set()

    seen, sizes = set(), []
    tracemalloc.start()
    for depth in (1000, 10_000):
        config.repro_level = depth
        threading.Thread(target=link, args=(depth, ended := threading.Event())).start()
        assert ended.wait(LONGEST_PROCESS)
    assert seen == {0}
    assert_flat(*sizes)
