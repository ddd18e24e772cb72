"""Seeded programs in which several actors save, assign, restore and patch settings, one step at a time."""

import asyncio
import contextvars
import itertools
import pickle
import queue
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from support import LONG, fork, on_thread
from torch._dynamo import config
from torch_support import per_context

pytestmark = per_context
DEFAULTS = {"recompile_limit": 8, "guard_nn_modules": True}


def serving(start):
    def serve():
        for future, function in iter(inbox.get, None):
            future.set_result(function())

    def run(function):
        inbox.put((future := Future(), function))
        return future.result(LONG)

    inbox = queue.SimpleQueue()
    start(serve)
    return run


def on_a_thread():
    return serving(lambda serve: threading.Thread(target=serve, daemon=True).start())


def in_pool_tasks():
    pool = ThreadPoolExecutor(1)
    return lambda function: pool.submit(function).result(LONG)


def in_an_asyncio_task():
    async def serve():
        while True:
            future, function = await inbox.get()
            future.set_result(function())

    def run(function):
        inbox.put_nowait((future := loop.create_future(), function))
        return loop.run_until_complete(future)

    loop, inbox = asyncio.new_event_loop(), asyncio.Queue()
    run.task = loop.create_task(serve())
    return run


def in_a_copied_context():
    return contextvars.copy_context().run


KINDS = [on_a_thread, in_pool_tasks, in_an_asyncio_task, in_a_copied_context]


class Actor:
    """`own` has what the actor has assigned and not restored. `undo` has its open blocks, the innermost last."""

    def __init__(self, kind):
        self.run, self.is_task = kind(), kind in (in_an_asyncio_task, in_a_copied_context)
        self.own, self.undo, self.restored = {}, [], set()

    def assign(self, key, value):
        self.run(lambda: setattr(config, key, value))
        self.own[key] = value

    def save_and_assign(self, key, value):
        def restore():
            self.assign(key, saved)
            if not had_own and not self.is_task:
                del self.own[key]
                self.restored.add(key)

        saved, had_own = self.run(lambda: getattr(config, key)), key in self.own
        self.assign(key, value)
        self.undo.append(restore)

    def patch(self, key, value):
        def leave():
            self.run(lambda: block.__exit__(None, None, None))
            self.own.pop(key)
            self.own.update(earlier)

        block, earlier = config.patch({key: value}), {key: self.own[key]} if key in self.own else {}
        self.run(block.__enter__)
        self.own[key] = value
        self.undo.append(leave)


def look():
    """What the caller reads, and what its cache keys say. Nothing here counts as the user's read of a setting."""
    scope = {"__name__": "torch.probe", "config": config, "keys": DEFAULTS}
    code = "{key: getattr(config, key) for key in keys}, config.save_config(), config.get_hash()"
    values, saved, digest = eval(code, scope)
    return values, {key: pickle.loads(saved)[key] for key in DEFAULTS}, digest


def program(seed, kinds, steps):
    rng, digests, history = random.Random(seed), {}, []
    lower, higher = itertools.count(-1, -1), itertools.count(100)
    actors = [Actor(rng.choice(kinds)) for _ in range(4)]
    for _ in range(80):
        actor, key, step = rng.choice(actors), rng.choice(list(DEFAULTS)), rng.choice(steps)
        value = next(rng.choice([lower, higher]))
        history.append((actors.index(actor), step, key, value))
        if step == "undo":
            actor.undo and actor.undo.pop()()
        elif step == "main":
            setattr(config, key, value)
        else:
            getattr(actor, step)(key, value)
        shared = look()[0]
        for reader in actors:
            values, in_key, digest = reader.run(look)
            assert in_key == values, history
            hashed = values["guard_nn_modules"]  # torch leaves the limits out of its hash
            assert digests.setdefault(digest, hashed) == hashed, history
            for name, found in values.items():
                # A worker that has restored torch's default may keep that for a while, as it would on stock.
                is_restored = name not in reader.own and name in reader.restored and found == DEFAULTS[name]
                assert found == reader.own.get(name, shared[name]) or is_restored, (actors.index(reader), history)
    for actor in actors:
        while actor.undo:
            actor.undo.pop()()
    return look()[0], on_thread(look)[0]


each_kind = pytest.mark.parametrize(
    "kinds", [*([kind] for kind in KINDS), KINDS], ids=[*(kind.__name__ for kind in KINDS), "mixed"]
)


@pytest.mark.harmless
@each_kind
def test_each_actor_reads_its_own_value_or_the_shared_one_and_all_is_restored_in_the_end(kinds):
    for seed in range(5):
        assert fork(program, seed, kinds, ["save_and_assign", "patch", "undo", "undo"])() == (DEFAULTS, DEFAULTS)


@each_kind
def test_the_same_beside_plain_assignments_and_the_main_thread(kinds):
    for seed in range(5):
        main, worker = fork(program, seed, kinds, ["save_and_assign", "assign", "patch", "undo", "undo", "main"])()
        assert main == worker != DEFAULTS
