"""Generated programs on one thread read what they read on stock.

A plain assignment on the main thread is meant to reach every context. So stock's side makes it in each context that has
no patch of the key. Tasks that save, assign and restore are compared as they are.
"""

import asyncio
import contextvars
import random

import pytest
from support import fork, on_thread
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch_support import per_context

import autopatch

pytestmark = [per_context, pytest.mark.harmless]
# Each key under its names. The second of a pair is an alias.
KEYS = [
    [(dynamo, "recompile_limit"), (dynamo, "cache_size_limit")],
    [(dynamo, "repro_level")],
    [(inductor, "triton.max_tiles")],
    [(dynamo, "verbose")],
]


def read_all():
    return [getattr(*names[0]) for names in KEYS]


def new_value(rng, name):
    """Few, so that values repeat, and the defaults among them."""
    return rng.choice([False, True] if name == "verbose" else [2, 8, 100, 101])


class Context:
    def __init__(self, real, patched=()):
        self.real, self.open = real, []
        self.patched = set(patched)  # keys that it was copied with

    def keys_in_open_patches(self):
        return {key for _, keys in self.open for key in keys}


def contexts_program(seed, *, assigns_for_all):
    """Patches in and out of order, assignments and copies. Returns every context's values after every step."""
    rng, log = random.Random(seed), []
    contexts = [Context(contextvars.copy_context())]
    reused = dynamo.patch(recompile_limit=7, repro_level=7)
    for _ in range(120):
        context, key = rng.choice(contexts), rng.randrange(len(KEYS))
        module, name = rng.choice(KEYS[key])
        step = rng.choice(["patch", "patch", "reuse", "leave", "leave", "leave", "assign", "assign", "copy"])
        if step in ("patch", "reuse"):
            entered = (module.patch(name, new_value(rng, name)), {key}) if step == "patch" else (reused, {0, 1})
            context.open.append(entered)
            context.real.run(entered[0].__enter__)
        elif step == "leave" and context.open:
            in_order = assigns_for_all is not None or rng.random() < 0.8
            context.real.run(context.open.pop(-1 if in_order else 0)[0].__exit__, None, None, None)
        elif step == "copy" and len(contexts) < 6:
            contexts.append(Context(context.real.copy(), context.patched | context.keys_in_open_patches()))
        elif step == "assign":
            value = new_value(rng, name)
            if assigns_for_all is None or key in context.keys_in_open_patches():
                context.real.run(setattr, module, name, value)
            elif key not in context.patched and not any(key in other.keys_in_open_patches() for other in contexts):
                for other in [context] if assigns_for_all else contexts:
                    if key not in other.patched:
                        other.real.run(setattr, module, name, value)
        log.append([other.real.run(read_all) for other in contexts])
    return log


def tasks_program(seed, *, assigns):
    async def body(name, rng, depth):
        for _ in range(rng.randrange(2, 5)):
            module, key = rng.choice(rng.choice(KEYS))
            step = rng.choice(["patch", "restore", "restore", "task", "yield", "assign"]) if depth < 4 else "yield"
            if step == "patch":
                with module.patch(key, new_value(rng, key)):
                    await body(name, rng, depth + 1)
                    setattr(module, key, new_value(rng, key))
                    log.append((name, read_all()))
            elif step == "restore":
                saved = getattr(module, key)
                await asyncio.sleep(0)
                setattr(module, key, new_value(rng, key))
                await body(name, rng, depth + 1)
                setattr(module, key, saved)
            elif step == "task":
                tasks.append(asyncio.create_task(body(len(tasks), random.Random(rng.random()), depth + 1)))
            elif step == "assign" and assigns:
                setattr(module, key, new_value(rng, key))
            else:
                await asyncio.sleep(0)
            log.append((name, read_all()))

    async def main():
        for _ in range(4):
            await body("main", rng, 0)
        for task in tasks:
            await task

    rng, log, tasks = random.Random(seed), [], []
    asyncio.run(main())
    return log, read_all()


def on_stock(function):
    return fork(lambda: (autopatch.uninstall(), function())[1])()


def for_seeds(program, run=lambda function: function(), **options):
    return lambda: [fork(run, lambda seed=seed: program(seed, **options))() for seed in range(12)]


def test_contexts_on_the_main_thread():
    stock = on_stock(for_seeds(contexts_program, assigns_for_all=False))
    ours_reach_all = autopatch.status()[0].state == "applied"
    assert for_seeds(contexts_program, assigns_for_all=ours_reach_all)() == stock


@pytest.mark.parametrize(
    "programs",
    [
        for_seeds(contexts_program, on_thread, assigns_for_all=None),
        for_seeds(tasks_program, assigns=False),
        for_seeds(tasks_program, on_thread, assigns=True),
    ],
    ids=["contexts on a worker", "tasks on the main thread", "tasks on a worker"],
)
def test_programs_read_what_they_read_on_stock(programs):
    assert programs() == on_stock(programs)
