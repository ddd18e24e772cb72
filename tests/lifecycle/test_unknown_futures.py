"""When upstream changes shape, a patch declines whole and says why, and the others go on."""

import random

import pytest
import torch
import triton
from support import messages, on_thread, python, restart, states
from torch_support import everything_patchable, new_function, tuned

import autopatch
from autopatch.core import edits
from autopatch.core.errors import Declined
from autopatch.lifecycle import registry
from autopatch.lifecycle.catalog import NAMES, PATCHES

each_patch = pytest.mark.parametrize("patch", PATCHES, ids=NAMES)


def changes_of(name):
    return [change for change in registry.changes()[name].changed if "autopatch" not in repr(change[1])]


def is_alias(owner, name):
    return owner in (triton, triton.compiler) and name in ("compile", "set_allocator")


def start_with(patch):
    ranks = {"rank-store": "spmd", "rank-caches": "mpmd"}.get(patch.name, "off")
    restart(AUTOPATCH_ENABLE=patch.name, AUTOPATCH_RANKS=ranks, AUTOPATCH_RANK=0)


@each_patch
@pytest.mark.slow
def test_a_patch_declines_whole_when_the_last_function_that_it_wraps_is_gone(patch, caplog):
    start_with(patch)
    assert states()[patch.name] != "disabled"
    wrapped = [(owner, name) for owner, name in changes_of(patch.name) if hasattr(vars(owner).get(name), "__wrapped__")]
    if not wrapped:
        pytest.skip("it wraps no function here")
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
        if not {patch.name, patch.requires} & {*disabled, *doomed}:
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
