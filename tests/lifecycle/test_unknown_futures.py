"""When upstream changes shape, a patch declines whole and says why, and the others go on."""

import inspect
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import compress, takewhile
from threading import Thread
from types import FunctionType

import pytest
import torch
import triton
from support import fork, messages, on_thread, python, restart, states
from torch_support import TORCH, backward_on_autograds_thread, everything_patchable, new_function, tuned

import autopatch
from autopatch import cli
from autopatch.core import edits
from autopatch.core.errors import Declined
from autopatch.lifecycle import registry
from autopatch.lifecycle.catalog import NAMES, PATCHES

each_patch = pytest.mark.parametrize("patch", PATCHES, ids=NAMES)


def changes_of(name):
    return [change for change in registry.changes()[name].changed if "autopatch" not in repr(change[1])]


def is_alias(owner, name):
    return owner in (triton, triton.compiler) and name in ("compile", "set_allocator")


MODES = {
    "settings-env": {"AUTOPATCH_RECOMPILE_LIMIT": 8},
    "deferred-errors": {"AUTOPATCH_CONFIG": "dynamo.verbose=0"},
    "rank-caches": {"AUTOPATCH_RANKS": "mpmd"},
} | {name: {"AUTOPATCH_RANKS": "spmd"} for name in ("rank-store", "autotune-choice", "inductor-choice")}


def start_with(patch):
    restart(AUTOPATCH_ENABLE=patch.name, AUTOPATCH_RANK=0, **MODES.get(patch.name, {}))


@each_patch
@pytest.mark.slow
def test_a_patch_declines_whole_when_the_last_function_that_it_wraps_is_gone(patch, caplog):
    start_with(patch)
    assert states()[patch.name] != "disabled"
    wrapped = [(owner, name) for owner, name in changes_of(patch.name) if hasattr(vars(owner).get(name), "__wrapped__")]
    if not wrapped:
        pytest.skip("it wraps no function here")
    if patch.name == "cudagraph-copies":
        wrapped.pop()  # without that one it stays, to warn a worker
    owner, name = next(change for change in reversed(wrapped) if not is_alias(*change))
    autopatch.uninstall()
    setattr(owner, name, None)
    autopatch.install()
    status = next(found for found in autopatch.status() if found.name == patch.name)
    assert status.state == "declined"
    assert changes_of(patch.name) == []
    assert name in status.reason or status.reason.startswith(f"needs {patch.requires}")
    assert sum(f"patch {patch.name} declined" in message for message in messages(caplog)) == (name in status.reason)
    assert sum(state == "applied" for state in states().values()) > 15


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_with_any_patches_disabled_or_declined_the_rest_work_and_uninstall_leaves_nothing(seed):
    def decline_some_midway(self, action):
        on_undo(self, action)
        if any(registry.changes()[name] is self for name in doomed) and rng.random() < 0.3:
            raise Declined("upstream has changed")

    def all_works():
        function, kernel = torch.compile(new_function(), backend="aot_eager", dynamic=False), tuned()
        assert on_thread(function, torch.ones(1)) == torch.fx.symbolic_trace(new_function())(1) == 2
        assert kernel.run(None, 1) == 32
        assert kernel.run(None, 1) == 32
        assert len(kernel.timed) == 3
        return kernel

    rng, on_undo, edits.Edits.on_undo = random.Random(seed), edits.Edits.on_undo, decline_some_midway
    disabled, doomed, healthy = rng.sample(NAMES, rng.randrange(12)), rng.sample(NAMES, rng.randrange(12)), states()
    assert "applied" in healthy.values()
    autopatch.uninstall()
    before = everything_patchable()
    restart(AUTOPATCH_DISABLE=",".join(disabled))
    edits.Edits.on_undo = on_undo
    changed = {key for key, value in everything_patchable().items() if before.get(key) is not value}
    for patch in PATCHES:
        if not {patch.name, patch.requires} & {*disabled, *doomed} and patch.name != "cudagraph-copies":
            assert states()[patch.name] == healthy[patch.name]
        assert states()[patch.name] == "applied" or changes_of(patch.name) == []
    kernel = all_works()
    autopatch.uninstall()
    after = everything_patchable()
    assert {key[1] for key in changed if before.get(key) is not after.get(key)} <= {"SKIP_DIRS_RE"}
    assert kernel.run(None, 2) == 32
    assert bool(changed)
    assert all_works().nargs is None


def test_a_changed_signature_declines():
    autopatch.uninstall()
    triton.runtime.Autotuner.prune_configs = lambda self, args, kwargs: self.configs
    restart(AUTOPATCH_UNPINNED="first")
    assert "takes ('args', 'kwargs')" in {p.name: p.reason for p in autopatch.status()}["autotune-choice"]


def test_on_untested_releases_mirroring_patches_stand_aside_and_only_a_limit_hit_says_so(caplog):
    torch.__version__, triton.__version__ = type(torch.__version__)("2.99.0"), "3.99.0"
    restart(AUTOPATCH_STRICT=1, AUTOPATCH_RECOMPILE_LIMIT=1)
    declined = {name for name, state in states().items() if state == "declined"}
    assert declined >= {"compile-once", "fx-turns", "stance-blocks", "cudagraph-sharing", "autotune-fast-path"}
    assert not declined & {"settings-store", "settings-env", "autotune-lock", "triton-allocator", "triton-cache-io"}
    function = torch.compile(new_function(), backend="eager")
    assert function(torch.ones(1)) == 2
    assert tuned().run(None, 1) == 32
    assert messages(caplog) == []
    function(torch.ones(1, 1))
    assert "compile-once stands aside (not tested with torch 2.99.0)" in messages(caplog)[0]


@pytest.mark.parametrize("asked", ["a mode", "a pin"])
def test_on_an_untested_release_what_is_not_honoured_gets_a_warning(asked, caplog):
    torch.__version__ = type(torch.__version__)("2.99.0")
    restart(AUTOPATCH_UNPINNED="first" if asked == "a mode" else "tune")
    if asked == "a pin":
        assert messages(caplog) == []
        autopatch.pin(tuned(), B=16)
    words = f"inductor-{'choice' if asked == 'a mode' else 'pins'} stands aside (not tested with torch 2.99.0)"
    assert [words in message for message in messages(caplog)] == [True]


def test_below_the_oldest_tested_torch_every_patch_stands_aside(caplog):
    torch.__version__ = type(torch.__version__)("2.7.1")
    restart(AUTOPATCH_ENABLE="keep-random-streams")
    assert set(states().values()) == {"declined"}
    assert [name for name in NAMES if changes_of(name)] == []
    assert ["keep-random-streams stands aside" in message for message in messages(caplog)] == [True]
    assert autopatch.report()["patches"][0]["reason"] == "not tested with torch 2.7.1"


@pytest.mark.slow
@pytest.mark.parametrize("strict", [0, 1])
def test_the_import_works_and_strict_raises_only_at_compile(strict):
    code = """
        import wrapt
        wrapt.when_imported("triton.compiler.compiler")(lambda module: delattr(module.CompiledKernel, "_init_handles"))
        import torch._dynamo, triton
        print("imported")
        print(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item())
    """
    child = python(code, check=False, AUTOPATCH_STRICT=strict)
    assert child.stdout == ("imported\n" if strict else "imported\n2.0\n")
    assert (
        child.stderr.count("patch triton-kernel-load declined: CompiledKernel._init_handles is missing") == 1 + strict
    )


def pretend_untested(**variables):
    torch.__version__, triton.__version__ = type(torch.__version__)("2.99.0"), "3.99.0"
    restart(**variables)


@pytest.mark.parametrize("strict", [0, 1])
@pytest.mark.parametrize("first", [0, 1], ids=["a compile", "a warm launch"])
def test_on_an_untested_release_a_second_thread_is_told_once_what_is_off(first, strict, caplog):
    pretend_untested(AUTOPATCH_STRICT=strict)
    kernel = tuned()
    uses = [lambda: torch.compile(new_function(), backend="eager")(torch.ones(1)), lambda: kernel[(1,)](None, 1)]
    for use in uses:
        use()
    backward_on_autograds_thread(uses[1])
    on_thread(int)
    assert messages(caplog) == []
    with pytest.raises(autopatch.AutopatchError, match="compile-once") if strict else nullcontext():
        on_thread(uses[first]), on_thread(uses[1 - first])
    words = "torch 2.99.0 and triton 3.99.0", "compile-once", "triton-kernel-load", "AUTOPATCH_UNTESTED=apply"
    assert [all(word in message for word in words) for message in messages(caplog)] == [True] * (1 - strict)


@pytest.mark.skipif(TORCH < (2, 16), reason="older releases need patches that the pretended one would not get")
def test_the_variable_applies_every_patch_on_an_untested_release(caplog):
    pretend_untested(AUTOPATCH_UNTESTED="apply")
    assert "declined" not in states().values()
    assert states()["compile-once"] == "applied"
    assert on_thread(tuned()[(1,)], None, 1) == 32
    assert messages(caplog) == []


def test_a_fault_in_recording_warns_once_and_a_gate_refuses_the_process(caplog, tmp_path, capsys):
    class Renamed:
        """Only torch's own code knows the new names of its fields."""

        def __init__(self, size):
            self._size = size

        def __getattr__(self, name):
            if sys._getframe(1).f_globals["__name__"].startswith("autopatch."):
                raise AttributeError(name)
            return getattr(self._size, name)

    autopatch.uninstall()
    compute = torch._dynamo.convert_frame.compute_cache_size
    torch._dynamo.convert_frame.compute_cache_size = lambda *args, **kwargs: Renamed(compute(*args, **kwargs))
    restart(AUTOPATCH_ONLY="*-report,autotune-lock")
    for _ in range(2):
        assert torch.compile(new_function(), backend="eager")(torch.ones(1)) == 2
    assert tuned().run(None, 1) == 32
    assert ["no longer recorded" in message for message in messages(caplog)] == [True]
    (tmp_path / "report.json").write_text(json.dumps(autopatch.report()))
    assert cli.main(["report", "--fail-on", "limit", str(tmp_path)]) == 1
    assert "recording stopped" in capsys.readouterr().err


def with_another_signature(function):
    def changed(*args, **kwargs):
        return function(*args, **kwargs)

    changed.__signature__ = inspect.signature(lambda something_new: None)
    return changed


@each_patch
@pytest.mark.slow
@pytest.mark.harmless
@pytest.mark.parametrize("change", ["gone", "another signature"])
def test_whichever_function_of_a_patch_has_changed_programs_still_get_right_results(patch, change):
    def after_the_change(owner, name):
        autopatch.uninstall()
        stock = inspect.getattr_static(owner, name)
        if type(stock) is not FunctionType:
            return True
        setattr(owner, name, None if change == "gone" else with_another_signature(stock))
        autopatch.install()
        if getattr(owner, name) is None:  # upstream's own code would use the new name
            setattr(owner, name, stock)
        function, kernel = torch.compile(new_function(), backend="eager", dynamic=False), tuned()
        results = [on_thread(function, torch.ones(size)).sum().item() for size in (1, 2)]
        return [*results, on_thread(kernel[(1,)], None, 1), kernel[(1,)](None, 1)] == [2, 4, 32, 32]

    start_with(patch)
    own = registry.changes().get(patch.name, edits.Edits())
    is_first = [all(shared not in other.groundwork for other in earlier_than(own)) for shared in own.groundwork]
    for one in (own, *compress(own.groundwork, is_first)):
        for owner, name in one.changed:
            if hasattr(vars(owner).get(name), "__wrapped__") and owner not in (Thread, ThreadPoolExecutor):
                assert fork(after_the_change, owner, name)(), name


def earlier_than(own):
    return takewhile(lambda other: other is not own, registry.changes().values())
