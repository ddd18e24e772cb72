"""Generated programs on one thread read what they read on stock.

Each task here reads a setting before it assigns it, and none raises a limit. So nothing is meant to be shared.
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
    return rng.choice([False, True] if name == "verbose" else [1, 2, 3, 8])


class Context:
    def __init__(self, real):
        self.real, self.open = real, []


def contexts_program(seed):
    """Patches in and out of order, assignments and copies. Returns every context's values after every step."""
    rng, log = random.Random(seed), []
    contexts = [Context(contextvars.copy_context())]
    reused = dynamo.patch(recompile_limit=7, repro_level=7)
    for _ in range(120):
        context, key = rng.choice(contexts), rng.randrange(len(KEYS))
        module, name = rng.choice(KEYS[key])
        step = rng.choice(["patch", "patch", "reuse", "leave", "leave", "leave", "assign", "assign", "copy"])
        if step in ("patch", "reuse"):
            entered = module.patch(name, new_value(rng, name)) if step == "patch" else reused
            context.open.append(entered)
            context.real.run(entered.__enter__)
        elif step == "leave" and context.open:
            in_order = rng.random() < 0.8
            context.real.run(context.open.pop(-1 if in_order else 0).__exit__, None, None, None)
        elif step == "copy" and len(contexts) < 6:
            contexts.append(Context(context.real.copy()))
        elif step == "assign":
            context.real.run(read_all)
            context.real.run(setattr, module, name, new_value(rng, name))
        log.append([other.real.run(read_all) for other in contexts])
    return log


def tasks_program(seed):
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
            elif step == "assign":
                getattr(module, key)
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


@pytest.mark.parametrize("run", [lambda function: function(), on_thread], ids=["main thread", "worker"])
@pytest.mark.parametrize("program", [contexts_program, tasks_program])
def test_programs_read_what_they_read_on_stock(program, run):
    def programs():
        return [fork(run, lambda seed=seed: program(seed))() for seed in range(12)]

    assert programs() == on_stock(programs)
