"""Random assignments, patches, thread starts and pool tasks, on real threads and on a plain model of the rules.

The values are negative, so that no limit is raised. test_generated_actors.py has raised limits.
"""

import itertools
import queue
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import LONG
from torch._dynamo import config
from torch_support import per_context

DEFAULTS = {"recompile_limit": 8, "accumulated_recompile_limit": 256, "repro_level": 2}


class Actor:
    """The main thread, another thread or a pool task: its model, and a way to run code in its real context."""

    def __init__(self, shared, inherited=(), worker=None):
        self.shared, self.worker = shared, worker
        self.is_main = False
        self.assigned = worker.assigned if worker else {}
        self.blocks = []  # (life, values, real patch), innermost first
        self.inherited = inherited  # (life, values)
        self.life = SimpleNamespace(open=True)
        self.task = self.life if worker else None  # keeps `held` alive
        self.held = [life for life, _ in inherited] if worker else []
        self.inbox = queue.Queue()

    def visible(self):
        own = [(life, dict(values)) for life, values, _ in self.blocks]
        own.append((SimpleNamespace(open=True), dict(self.assigned)))
        kept = self.held if self.task and self.task.open else []
        return own + [(life, values) for life, values in self.inherited if life.open or any(life is k for k in kept)]

    def expects(self, key):
        return next((values[key] for _, values in self.visible() if key in values), self.shared[key])

    def assign(self, key, value):
        self.do(setattr, config, key, value)
        patched = (values for _, values, _ in self.blocks if key in values)
        next(patched, self.shared if self.is_main else self.assigned)[key] = value

    def close_block(self):
        life, _, patch = self.blocks.pop(0)
        life.open = False
        self.do(patch.__exit__, None, None, None)

    def do(self, function, *args):
        if self.is_main:
            return function(*args)
        future = Future()
        self.inbox.put((future, function, args))
        return future.result(LONG)

    def serve(self):
        for future, function, args in iter(self.inbox.get, None):
            future.set_result(function(*args))


def save_assign_restore(key, value):
    saved = getattr(config, key)
    setattr(config, key, value)
    setattr(config, key, saved)


@per_context
@pytest.mark.parametrize("seed", range(12))
def test_real_threads_agree_with_the_model(seed):
    rng, values, shared = random.Random(seed), itertools.count(-1, -1), dict(DEFAULTS)
    main = Actor(shared)
    main.is_main = True
    actors, history = [main], []
    idle_workers = [SimpleNamespace(pool=ThreadPoolExecutor(1), assigned={}) for _ in range(3)]
    for _ in range(250):
        actor, key = rng.choice([main, *actors]), rng.choice(list(DEFAULTS))
        step = rng.choice(["assign", "patch", "patch", "close", "close", "restore", "start", "submit", "end"])
        history.append((actors.index(actor), step, key))
        if step == "assign":
            actor.assign(key, next(values))
        elif step == "patch":
            changes = {name: next(values) for name in rng.sample(list(DEFAULTS), rng.randint(1, 2))}
            actor.blocks.insert(0, (SimpleNamespace(open=True), dict(changes), patch := config.patch(changes)))
            actor.do(patch.__enter__)
        elif step == "close" and actor.blocks:
            actor.close_block()
        elif step == "restore":
            actor.do(save_assign_restore, key, next(values))
        elif step == "start" and len(actors) < 8:
            actors.append(child := Actor(shared, actor.visible()))
            child.task, child.held = actor.task, actor.held
            child.finish = (thread := threading.Thread(target=child.serve, daemon=True)).join
            actor.do(thread.start)
        elif step == "submit" and idle_workers:
            actors.append(child := Actor(shared, actor.visible(), idle_workers.pop()))
            child.finish = actor.do(child.worker.pool.submit, child.serve).result
        elif step == "end" and actor is not main:
            while actor.blocks:
                actor.close_block()
            actor.inbox.put(None)
            actor.finish()
            actor.life.open = False
            actors.remove(actor)
            idle_workers += [actor.worker] if actor.worker else []
        for reader in actors:
            read = reader.do(lambda: {name: getattr(config, name) for name in DEFAULTS})
            assert read == {name: reader.expects(name) for name in DEFAULTS}, (actors.index(reader), history)
