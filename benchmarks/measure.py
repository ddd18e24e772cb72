"""Each contender is a process of its own. They take turns, so that a noisy moment hits all alike."""

import itertools
import json
import os
import subprocess
import sys
import timeit
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
STOCK, OURS = "stock", "autopatch"


def show(what, value, target=None, note=""):
    verdict = "" if target is None else f"at most {target:g}: {'met' if value <= target else 'MISSED'}"
    print(f"{what:<62}{value:>9.3f}  {verdict:<22}{note}", flush=True)


def environment(contender, **variables):
    ours = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return ours | {"AUTOPATCH": str(int(contender == OURS))} | {name: str(value) for name, value in variables.items()}


def start(function, contender, *arguments, **variables):
    command = [
        sys.executable,
        "-m",
        __name__,
        function.__module__,
        function.__name__,
        json.dumps([contender, *arguments]),
    ]
    return subprocess.Popen(command, cwd=ROOT, env=environment(contender, **variables), stdin=-1, stdout=-1, text=True)


def call(function, contender, *arguments, **variables):
    """What function(contender, *arguments) returns in a new process."""
    return result_of(start(function, contender, *arguments, **variables))


def result_of(child):
    return json.loads(child.communicate()[0].splitlines()[-1])


def serve(cases):
    """Time each case that the parent names. A case is a function, or a context manager factory that gives one."""
    print(json.dumps(list(cases)), flush=True)
    counts = {}
    for name in map(str.strip, sys.stdin):
        with cases[name]() as function:
            timer = timeit.Timer(function)
            count = counts[name] = counts.get(name) or max(1, timer.autorange()[0] // 20)
            print(timer.timeit(count) / count, flush=True)


class Started:
    """Groups of processes, each with one for stock and one for each contender."""

    def __init__(self, groups):
        self.groups, self.names, self.returned = groups, None, {}

    def wait_until_ready(self):
        if self.names is None:
            for child in (child for group in self.groups for child in group.values()):
                self.names = json.loads(child.stdout.readline())


def start_all(worker, contenders, processes, *arguments):
    return Started([{name: start(worker, name, *arguments) for name in (STOCK, *contenders)} for _ in range(processes)])


def side_by_side(worker, contenders, processes=3, rounds=40):
    return take_turns(start_all(worker, contenders, processes), rounds)


def take_turns(started, rounds):
    """{case: {contender: (median ratio to stock, median microseconds)}}"""
    samples = defaultdict(lambda: defaultdict(list))
    started.wait_until_ready()
    for turn, children, name in itertools.product(range(rounds), started.groups, started.names):
        for contender, child in list(children.items())[:: 1 if turn % 2 else -1]:
            print(name, file=child.stdin, flush=True)
            samples[name][contender].append(float(child.stdout.readline()))
    children = [pair for group in started.groups for pair in group.items()]
    with ThreadPoolExecutor(len(children)) as pool:
        started.returned = dict(pool.map(lambda pair: (pair[0], result_of(pair[1])), children))
    return {
        name: {
            contender: (median(a / b for a, b in zip(times, by[STOCK], strict=True)), median(times) * 1e6)
            for contender, times in by.items()
        }
        for name, by in samples.items()
    }


def show_all(results, targets):
    for name, by_contender in results.items():
        for contender, (ratio, time) in by_contender.items():
            if contender != STOCK:
                note = f"{time:.2f} against {by_contender[STOCK][1]:.2f} µs"
                show(f"{name}: {contender}", ratio, targets.get(name) if contender == OURS else None, note)


def add_global_lock():
    """The usual cure for Triton's autotuner."""
    import threading

    from triton.runtime import Autotuner

    def locked(self, *args, **kwargs):
        with lock:
            return run(self, *args, **kwargs)

    lock, run, Autotuner.run = threading.RLock(), Autotuner.run, locked


if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    print(json.dumps(getattr(import_module(module), name)(*json.loads(arguments))))
