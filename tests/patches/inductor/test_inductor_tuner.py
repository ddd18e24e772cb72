"""Inductor's autotuner: torch's own `run` and tuning steps, over launchers that need no GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
from support import Pause, Task, our_calls
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import autopatch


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
    assert [task.result() for task in tasks] == tuner.launchers * 2
    assert tuner.timings == 1


@pytest.mark.harmless
def test_warm_kernels_run_none_of_our_code():
    kernels = [Tuner() for _ in range(5)]

    def graph():
        return [kernel.run(stream=0) for kernel in kernels]

    graph()
    assert our_calls(graph) == []


@pytest.mark.parametrize("other_device", [1, pytest.param(0, marks=pytest.mark.harmless)])
def test_a_kernel_with_no_device_index_is_timed_apart_from_others_on_the_current_device(other_device):
    """Under `compile_on_one_rank`, a kernel's index is None."""

    def time_on(index, launch):
        tuner = Tuner()
        tuner.device_props = SimpleNamespace(type="cuda", index=index)
        tuner.get_device_interface = lambda: SimpleNamespace(current_device=lambda: 1)
        return tuner.bench(launch)

    autopatch.uninstall()
    CachingAutotuner.bench = lambda tuner, launch: launch()
    autopatch.install()
    first = Task(time_on, None, pause := Pause())
    with pause:
        assert Task(time_on, other_device, int).until_blocked().done() == (other_device != 1)
    first.result()
