"""Inductor's autotuner: torch's own `run` and tuning steps, over launchers that need no GPU."""

from unittest import mock

import pytest
from support import Pause, Task, our_calls
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


class Launcher:
    store_cubin, cache_hash, n_regs, n_spills, shared = False, "", 0, 0, 0

    def __init__(self):
        self.config = mock.Mock(found_by_coordesc=False, pre_hook=None, kwargs={})

    def __call__(self, *args, **kwargs):
        return self


class Tuner(CachingAutotuner):
    precompile_time_taken_ns = 0

    def __init__(self, during=lambda: None):
        self.launchers, self.inductor_meta, self.triton_meta = [Launcher(), Launcher()], {}, {}
        self.timings, self.during, self.fn = 0, during, mock.Mock(__name__="kernel")

    def __getattr__(self, name):
        return () if name.endswith(("plugins", "results")) else None

    def benchmark_all_configs(self, *args, **kwargs):
        self.timings += 1
        self.during()
        return {launcher: (self.timings + place) % 2 for place, launcher in enumerate(self.launchers)}

    def _prune_compile_results_to_launcher(self, launcher):
        pass


def test_threads_that_come_together_tune_once():
    tuner = Tuner(pause := Pause())
    tasks = [Task(lambda: tuner.run(stream=0))]
    with pause:
        tasks.append(Task(lambda: tuner.run(stream=0)).until_blocked())
    assert ([task.result() for task in tasks], tuner.timings) == (tuner.launchers * 2, 1)


@pytest.mark.harmless
def test_warm_kernels_run_none_of_our_code():
    kernels = [Tuner() for _ in range(5)]

    def graph():
        return [kernel.run(stream=0) for kernel in kernels]

    graph()
    assert our_calls(graph) == []
