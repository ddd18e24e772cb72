"""install, uninstall and status."""

import contextvars
import re
import sys
import threading

import pytest
import torch
import triton
from support import messages, on_thread, python, restart, states
from torch._dynamo import config
from torch_support import everything_patchable, new_function, per_context, tuned

import autopatch
from autopatch.lifecycle import registry
from autopatch.lifecycle.catalog import PATCHES

OPT_IN = ",".join(patch.name for patch in PATCHES if patch.is_opt_in)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch", "triton", "torch._dynamo, triton", "triton, torch._dynamo"])
def test_any_import_order_is_quiet_and_loads_no_more_than_stock(imports):
    code = f"""
        import {imports}, sys, autopatch
        print([name in sys.modules for name in ("torch", "torch._dynamo", "triton")])
        print({{patch.name: patch.state for patch in autopatch.status()}})
    """
    child = python(code, "-W", "error::ImportWarning")
    loaded, found = map(eval, child.stdout.splitlines())
    assert "autopatch" not in child.stderr
    assert "declined" not in found.values()
    assert loaded == ["torch" in imports, "dynamo" in imports, "triton" in imports]
    assert found["autotune-lock"] == ("applied" if loaded[2] else "waiting")
    assert found["compile-once"] == ("applied" if loaded[1] else "waiting")


def test_torch_compiles_where_triton_is_not_installed():
    code = """
        import sys
        sys.modules["triton"] = None
        import torch, autopatch
        print(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item())
        print({patch.name: patch.state for patch in autopatch.status()}["autotune-lock"])
    """
    child = python(code, AUTOPATCH_STRICT=1)
    assert child.stdout == "2.0\nwaiting\n"


def test_every_patch_applies_or_is_not_needed_and_says_why():
    restart(AUTOPATCH_ENABLE=OPT_IN)
    assert set(states().values()) == {"applied", "not needed"}
    assert all(patch.reason for patch in autopatch.status())


@per_context
def test_install_by_hand_after_torch_was_configured():
    code = """
        import site, sys
        sys.path += site.getsitepackages() + sys.argv[1:]
        import torch._dynamo.config as config, autopatch
        from concurrent.futures import ThreadPoolExecutor
        (pool := ThreadPoolExecutor(1)).submit(int).result()
        config.recompile_limit = 84
        print(pool.submit(lambda: config.recompile_limit).result())
        autopatch.install()
        autopatch.install()
        print(pool.submit(lambda: config.recompile_limit).result())
    """
    assert python(code, "-S", PYTHONPATH=":".join(sys.path)).stdout == "8\n84\n"


def test_uninstall_undoes_every_change():
    autopatch.uninstall()
    before, code = everything_patchable(), torch.compiler.is_compiling.__code__
    autopatch.install()
    assert (id(threading.Thread), "start") in before
    assert any(value is not before.get(key) for key, value in everything_patchable().items() if key[1] == "run")
    autopatch.uninstall()
    after = everything_patchable()
    skip_list = "SKIP_DIRS_RE"  # dynamo keeps skipping our files: another library may still hold a wrapper
    changed = {key[1] for key in before.keys() | after.keys() if before.get(key) is not after.get(key)}
    assert changed <= {skip_list}
    assert torch.compiler.is_compiling.__code__ is code
    assert set(states().values()) == {"disabled"}


@per_context
def test_after_uninstall_the_caller_keeps_its_settings_and_all_still_works():
    config.recompile_limit, kernel = 84, tuned()
    function = torch.compile(new_function(), backend="eager", dynamic=False)
    assert on_thread(lambda: config.recompile_limit) == 84
    assert kernel.run(None, 1) == 32
    assert function(torch.ones(1)) == 2
    autopatch.uninstall()
    assert config.recompile_limit == 84
    assert contextvars.Context().run(lambda: config.recompile_limit) == 8
    assert kernel.run(None, 1) == 32
    assert kernel.run(None, 2) == 32
    assert function(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("which", ["it alone", "all but it"])
@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_with_patches_disabled_the_rest_work_and_nothing_of_the_disabled_is_left(patch, which):
    others = {other.name for other in PATCHES} - {patch.name, patch.requires}
    disabled = {patch.name} if which == "it alone" else others
    restart(AUTOPATCH_ENABLE=OPT_IN, AUTOPATCH_DISABLE=",".join(disabled), AUTOPATCH_STRICT=1)
    disabled |= {other.name for other in PATCHES if other.requires in disabled}
    assert {name for name, state in states().items() if state in ("disabled", "declined")} == disabled

    files = {frame.f_code.co_filename for frame in frames_of_a_compile_and_a_launch()}
    left = {name for name in disabled for file in files if re.search(rf"/{name.replace('-', '_')}(/|\.py)", file)}
    assert left <= {"own-frames"}  # it also holds the mark that others put on their functions
    assert [name for name in disabled if registry.changes()[name].changed] == []
    assert hasattr(triton.runtime.Autotuner.run, "serialized") == ("autotune-lock" not in disabled)


def frames_of_a_compile_and_a_launch():
    def use():
        sys.setprofile(lambda frame, event, _: event == "call" and frames.setdefault(frame.f_code, frame))
        assert torch.compile(new_function(), backend="eager")(torch.ones(1)) == 2
        assert torch.fx.symbolic_trace(new_function())(1) == 2
        kernel = tuned()
        assert [kernel.run(None, 1), kernel.run(None, 1)] == [32, 32]
        assert len(kernel.timed) == 3

    frames = {}
    on_thread(use)
    return frames.values()


@pytest.mark.slow
def test_a_default_compile_loads_no_optional_feature():
    code = """
        import sys, torch._inductor.config, triton
        torch._inductor.config.cpp.vec_isa_ok = True  # each probe of the CPU would start an interpreter
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        print(*(name for name in sys.modules if "autopatch" in name))
    """
    loaded = python(code).stdout.split()
    optional = (
        "reports.process",
        "doctor",
        "distributed",
        "random",
        "decide",
        "in_force",
        "choice",
        "settings_env",
        "deferred_errors",
    )
    assert "autopatch.patches.dynamo.compile_once" in loaded
    assert [name for name in loaded if any(word in name for word in optional)] == []


@pytest.mark.parametrize("variable", ["AUTOPATCH_DISABLE", "AUTOPATCH_ENABLE"])
def test_an_unknown_patch_name_is_a_warning_and_the_known_ones_count(variable, caplog):
    restart(**{variable: "compile-onc,keep-random-streams"})
    assert ["Did you mean compile-once?" in message for message in messages(caplog)] == [True]
    assert states()["compile-once"] == "applied"
    assert states()["keep-random-streams"] == ("applied" if variable == "AUTOPATCH_ENABLE" else "disabled")
