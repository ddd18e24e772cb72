"""Compares a process that has autopatch with one that has not. accepted.txt lists each difference that we accept."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import pytest
import snapshot
import torch
from simulated_device import graphed
from support import LONGEST_PROCESS, on_thread, our_calls, start
from torch_support import new_function, tuned

from autopatch.lifecycle.catalog import PATCHES

MODULES = [name for patch in PATCHES for stage in patch.stages for name in stage.modules]
EVERYTHING = {"AUTOPATCH_ENABLE": "keep-random-streams", "AUTOPATCH_STRICT": 1, "AUTOPATCH_RECOMPILE_LIMIT": 8}
MODES = {
    "default": {},
    "spmd": {**EVERYTHING, "AUTOPATCH_RANKS": "spmd", "AUTOPATCH_RANK": 0, "AUTOPATCH_UNPINNED": "first"},
    "mpmd": {**EVERYTHING, "AUTOPATCH_RANKS": "mpmd", "AUTOPATCH_RANK": 0, "AUTOPATCH_SHARE": "all"},
}
LINES = Path(__file__).with_name("accepted.txt").read_text(encoding="utf-8").splitlines()
ACCEPTED = [[part.strip() for part in line.split("|")] for line in LINES if line and not line.startswith("#")]


def differences(variables):
    """Return the names that we have replaced, and each way in which one of them differs from stock's."""
    children = [start(snapshot.main, {"modules": MODULES}, **chosen) for chosen in ({"AUTOPATCH": 0}, variables)]
    stock, ours = (json.loads(child.stdout.readline()) for child in children)
    modules = {name.partition(":")[0] for name in stock}
    replaced = {
        name
        for name, (origin, _) in ours.items()
        if (origin != stock[name][0] if name in stock else "autopatch" in origin and name.partition(":")[0] in modules)
    }
    # A module that has imported one of them by name may still hold stock's, which pickle can then no longer find.
    originals = {stock[name][1] for name in replaced & stock.keys() if stock[name][0].endswith(".py")}
    asked = json.dumps([*replaced, *(name for name, (_, identity) in stock.items() if identity in originals)])
    before, after = (json.loads(child.communicate(asked, LONGEST_PROCESS)[0]) for child in children)
    changed = [(name, "is new") for name in after.keys() - before.keys()]
    for name, facts in before.items():
        for aspect in (aspect for aspect in facts if facts[aspect] != after[name][aspect]):
            is_skipped = (facts[aspect], after[name][aspect]) == ("UserFunctionVariable", "SkipFunctionVariable")
            changed.append((name, "is not inlined" if is_skipped else aspect))
    return replaced, sorted(changed)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_what_we_replace_looks_as_on_stock(mode, tmp_path):
    variables = dict(MODES[mode])
    if mode == "spmd":
        pins = tmp_path / "pins.toml"
        pins.write_text('version = 2\n[[pin]]\nkernel = "none.*"\nconfig = { B = 1 }\n')
        variables |= {"AUTOPATCH_PINS": pins, "AUTOPATCH_STORE": f"file://{tmp_path}/store"}
    replaced, changed = differences(variables)
    assert {"threading:Thread.start", "triton.runtime.autotuner:Autotuner.run"} <= replaced
    unexpected = [
        f"{name} | {aspect}"
        for name, aspect in changed
        if not any(fnmatchcase(name, pattern) and aspect in kinds.split(", ") for pattern, kinds, _ in ACCEPTED)
    ]
    assert not unexpected, "\n".join(unexpected)


def start_a_thread():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()


def submit(pool):
    return pool.submit(int).result()


def read_a_setting():
    return torch._dynamo.config.recompile_limit


def patch_a_setting():
    with torch._dynamo.config.patch(recompile_limit=9):
        pass


def call_past_the_limit():
    torch._dynamo.config.recompile_limit = 1
    function = torch.compile(new_function(), backend="eager", dynamic=False)
    function(torch.ones(1))
    return partial(function, torch.ones(2))


WARM_PATHS = {
    "a compiled call": lambda: partial(torch.compile(new_function(), backend="eager"), torch.ones(1)),
    "a call past the limit": call_past_the_limit,
    "an eager module": lambda: partial(torch.nn.Linear(1, 1), torch.ones(1)),
    "a tuned launch": lambda: partial(tuned()[(1,)], None, 1),
    "a CUDA graph": lambda: partial(graphed(), 0),
    "reading a setting": lambda: read_a_setting,
    "a patch block": lambda: patch_a_setting,
    "starting a thread": lambda: start_a_thread,
    "submitting a task": lambda: partial(submit, ThreadPoolExecutor(1)),
}


@pytest.mark.harmless
@pytest.mark.parametrize("where", [lambda function: function(), on_thread], ids=["main", "worker"])
@pytest.mark.parametrize("path", WARM_PATHS)
def test_a_warm_path_runs_few_of_our_functions_and_leaves_nothing_behind(path, where):
    def objects_after(calls):
        for _ in range(calls):
            use()
        gc.collect()
        return sum(not type(one).__name__.startswith("hamt") for one in gc.get_objects())  # torch leaves those itself

    def measure():
        before = objects_after(20)
        return our_calls(use), objects_after(1000) - before

    use = WARM_PATHS[path]()
    called, left_behind = where(measure)
    most = next((int(kind.split()[0]) for name, kind, _ in ACCEPTED if name == path), 0)
    assert len(called) <= most, f"{path}: {len(called)}: {called}"
    assert left_behind < 250
