"""Pins, recording, agreement and AUTOPATCH_UNPINNED for the kernels in a graph. Each `run` is a process."""

import re

import pytest
import torch
from inductor_support import ONE_CONFIG, Machine, users_kernel
from support import Pause, Task, fork, messages, our_calls, restart, states
from torch_support import TORCH

import autopatch
from autopatch import AutopatchError

KINDS = {
    "grid": {},
    "coordinate descent": {"coordinate_descent_tuning": True},
    "scaled block": {"heuristic": ONE_CONFIG},
    "user's kernel": {"heuristic": users_kernel(8, 64, 2048)},
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
SLOW, FAST = 8, 4096  # two machines' favourites


@pytest.fixture
def run(tmp_path):
    """Returns the block size that ran, and how many timings it took."""

    def in_process(favourite, kind, cache, variables):
        restart(**variables)
        machine = Machine(tmp_path / str(cache or len(list(tmp_path.iterdir()))), favourite, registers=128)
        return machine.launch(**kind), len(machine.timed)

    return lambda favourite, kind, cache=None, **variables: fork(in_process, favourite, kind, cache, variables)()


@pytest.fixture
def pins(tmp_path):
    return tmp_path / "pins.toml"


@kinds
def test_a_replay_makes_the_recordings_choice_and_times_nothing(run, pins, kind):
    recorded, timings = run(SLOW, kind, AUTOPATCH_RECORD=pins)
    stock = run(FAST, kind, "warm")[0]
    assert timings > 0
    assert stock != recorded
    for cache in (None, "warm"):
        assert run(FAST, kind, cache, AUTOPATCH_PINS=pins, AUTOPATCH_UNPINNED="error") == (recorded, 0)
    assert run(FAST, kind, "warm")[0] == stock, "the pin got into the cache"


@kinds
def test_a_cached_winner_is_recorded(run, pins, kind):
    run(SLOW, kind, "warm")
    recorded = run(SLOW, kind, "warm", AUTOPATCH_RECORD=pins)[0]
    assert run(FAST, kind, AUTOPATCH_PINS=pins) == (recorded, 0)


def test_a_second_recorder_follows_the_file(run, pins):
    assert run(SLOW, {}, AUTOPATCH_RECORD=pins)[0] == run(FAST, {}, AUTOPATCH_RECORD=pins)[0]


@kinds
@pytest.mark.parametrize("leaders_cache", [None, "slow"])
def test_ranks_agree_whatever_their_caches_hold(run, tmp_path, kind, leaders_cache):
    store = {"AUTOPATCH_STORE": f"file://{tmp_path}/store"}
    slow, fast = run(SLOW, kind, "slow")[0], run(FAST, kind, "fast")[0]
    assert run(SLOW, kind, leaders_cache, **store)[0] == slow != fast
    for cache in (None, "fast"):
        assert run(FAST, kind | {"index": 3}, cache, **store) == (slow, 0)
    assert run(FAST, kind, "fast", **store) == (slow, 0)


@pytest.mark.on_stock("FileNotFoundError")
def test_a_rank_that_is_overtaken_launches_only_the_winner(run, tmp_path):
    """Nor may another of its threads launch the local winner meanwhile."""
    restart(AUTOPATCH_STORE=(store := f"file://{tmp_path}/store"))
    machine = Machine(tmp_path / "own", FAST)
    kernel, pause, leader = machine.kernel(), Pause(), run(SLOW, {}, AUTOPATCH_STORE=store + "2")[0]
    kernel.save_cache_hook = lambda *args, **kwargs: pause()  # stock has made its winner the only launcher by now
    tasks = [Task(lambda: kernel.run(None, stream=0))]
    with pause:
        (tmp_path / "store").write_bytes((tmp_path / "store2").read_bytes())
        tasks.append(Task(lambda: kernel.run(None, stream=0)).until_blocked())
    assert [task.result() for task in tasks] == [leader] * 2


@kinds
def test_first_does_not_depend_on_timing_or_the_cache(run, kind):
    run(SLOW, kind, "slow"), run(FAST, kind, "fast")
    results = {run(FAST, kind, cache, AUTOPATCH_UNPINNED="first") for cache in (None, "slow", "fast")}
    assert [timings for _, timings in results] == [0]


def test_first_passes_over_what_cannot_run(tmp_path):
    restart(AUTOPATCH_UNPINNED="first")
    assert Machine(tmp_path, FAST, too_large=[8]).launch(users_kernel(8, 64, 2048)) == 64


@pytest.mark.skipif(TORCH < (2, 10), reason="torch has no deterministic mode")
def test_first_takes_the_reduction_that_torchs_own_mode_takes(run):
    assert run(FAST, {}, AUTOPATCH_UNPINNED="first") == run(FAST, {"deterministic": True})


def test_a_kernel_is_known_by_what_it_is(run, pins):
    recorded = run(SLOW, {}, AUTOPATCH_RECORD=pins)[0]
    elsewhere = {"name": "triton_red_fused_other_17", "index": 5, "backend_hash": "new", "autotune_local_cache": False}
    assert run(FAST, elsewhere, AUTOPATCH_PINS=pins) == (recorded, 0)


@pytest.mark.parametrize(
    ("recorded", "changed"),
    [({}, {"body": "2"}), ({"heuristic": users_kernel(8, 64)}, {"heuristic": users_kernel(16, 64)})],
)
def test_a_pin_for_what_has_changed_is_unmatched(run, pins, tmp_path, caplog, recorded, changed):
    run(SLOW, recorded, AUTOPATCH_RECORD=pins)
    restart(AUTOPATCH_PINS=pins)
    assert Machine(tmp_path / "new", FAST).launch(**changed) == run(FAST, changed, AUTOPATCH_PINS="")[0]
    assert autopatch.report()["unmatched_pins"] == [f"{pins}, inductor pin 1 (triton_red_fused_sum)"]
    assert ["record again" in message for message in messages(caplog)] == [True]


@pytest.mark.parametrize("block", ["R0_BLOCK = 16", "R0_BLOCK = 1048576", 'R0_BLOCK = "8"', "R1_BLOCK = 8"])
@pytest.mark.on_stock("FileNotFoundError")
def test_a_pin_that_does_not_fit_is_not_applied(run, pins, tmp_path, caplog, block):
    run(SLOW, {}, AUTOPATCH_RECORD=pins)
    pins.write_text(re.sub(r"R0_BLOCK = \d+", block, pins.read_text()))
    restart(AUTOPATCH_PINS=pins, AUTOPATCH_UNPINNED="error")
    with pytest.raises(AutopatchError, match="no pin for triton_red_fused_sum"):
        Machine(tmp_path / "new", FAST, too_large=[16]).launch()
    assert ["does not fit" in message for message in messages(caplog)] == [True]
    assert len(autopatch.report()["unmatched_pins"]) == 1


def test_error_spares_generated_kernels_until_a_file_has_pins_for_them(run, pins, tmp_path):
    pins.write_text('version = 1\n[[pin]]\nkernel = "*"\nconfig = { R0_BLOCK = 8 }\n')
    strict = {"AUTOPATCH_PINS": pins, "AUTOPATCH_UNPINNED": "error", "AUTOPATCH_STRICT": 1}
    assert run(FAST, {}, **strict) == run(FAST, {})
    assert run(FAST, {"heuristic": users_kernel(8)}, **strict) == (8, 0)
    with pytest.raises(AssertionError, match="AutopatchError: no pin for mine "):
        run(FAST, {"heuristic": users_kernel(8, 64), "name": "mine_0"}, **strict)


def test_a_first_launch_zeroes_what_a_timing_would(tmp_path):
    restart(AUTOPATCH_UNPINNED="first")
    kernel = Machine(tmp_path, FAST).kernel(users_kernel(8, 64))
    kernel.reset_to_zero_arg_names = ["out"]
    assert kernel.run(first := torch.ones(1), stream=0) == 8
    assert kernel.run(second := torch.ones(1), stream=0) == 8
    assert first == 0
    assert second == 1


@kinds
def test_a_decided_kernel_stays_decided_and_runs_none_of_our_code(tmp_path, kind):
    restart(AUTOPATCH_UNPINNED="first")
    machine = Machine(tmp_path, FAST, registers=128)
    block = (kernel := machine.kernel(**kind)).run(None, stream=0)
    kernel.precompile(warm_cache_only=False)  # as for another graph that has it
    assert [name for name in our_calls(lambda: kernel.run(None, stream=0)) if "allocator" not in name] == []
    assert kernel.run(None, stream=0) == block
    assert machine.timed == []


@pytest.mark.harmless
def test_with_no_mode_nothing_changes(tmp_path):
    kernel = Machine(tmp_path, FAST).kernel(ONE_CONFIG, coordinate_descent_tuning=True)
    assert len(kernel.launchers) == 1
    assert [key for key in kernel.inductor_meta if "autopatch" in key] == []
    assert states()["inductor-choice"] in ("not needed", "disabled")
