"""No hook of ours waits for an import, and no patch sees a half-run module."""

import faulthandler
import itertools
import shutil
import sys
import threading
from importlib import import_module
from pathlib import Path

import pytest
from support import LONG, TRITON_ENABLES_THE_GIL, Pause, Task, call, fork, python, states

import autopatch
from autopatch.lifecycle import registry
from autopatch.lifecycle.catalog import PATCHES

WATCHED = sorted({name for patch in PATCHES for stage in patch.stages for name in stage.modules})
BODY = "__import__('test_imports').body(__name__)\nhas_run = True\n"
# With these, a package counts as torch or Triton.
LIBRARY = "import sys\n__version__ = '{}'\nsys.modules[__name__ + '._C'] = sys\n"
pauses = {}


def body(name):
    pauses.get(name, int)()


def import_together(first, second):
    """`second` is imported while `first` has half run. The steps only note what they are given."""
    seen, pauses[first] = set(), Pause()

    def consider(progress, stage):
        if all(map(registry.has_run, stage.modules)):
            seen.update((name, hasattr(sys.modules[name], "has_run")) for name in (stage.library, *stage.modules))

    registry._consider = consider
    if not first.startswith(("torch", "triton")):  # other libraries are watched only once one of these is on its way
        autopatch.install()
    faulthandler.dump_traceback_later(LONG, exit=True)
    early = Task(import_module, first)
    with pauses[first]:
        late = Task(import_module, second).until_blocked()
        Task(import_module, "colorsys").result()  # any other import goes on
    early.result(), late.result()
    assert all(has_run for _, has_run in seen), (first, second, seen)
    ready = {
        name
        for patch in PATCHES
        for stage in patch.stages
        if set(stage.modules) <= set(sys.modules)
        for name in stage.modules
    }
    assert ready <= {name for name, _ in seen}, (first, second)


def every_pair():
    import_module("autopatch.lifecycle.switch")
    for pair in itertools.permutations(WATCHED, 2):
        fork(import_together, *pair)()


@pytest.mark.matrix
def test_every_watched_module_against_every_other(tmp_path):
    for name in WATCHED:
        for parts in (name.split(".")[: end + 1] for end in range(name.count(".") + 1)):
            tmp_path.joinpath(*parts).mkdir(exist_ok=True)
            tmp_path.joinpath(*parts, "__init__.py").write_text(BODY)
    for name, version in (("torch", "2.16.0"), ("triton", "3.9.0")):
        (tmp_path / name / "__init__.py").write_text(LIBRARY.format(version) + BODY)
    call(every_pair, cwd=tmp_path)


def install_during_an_import():
    pauses["triton"] = Pause()
    task = Task(import_module, "triton")
    with pauses["triton"]:
        autopatch.install()
        assert states()["autotune-lock"] == "waiting"
    task.result()
    assert states()["autotune-lock"] == "declined"  # by the empty package, now that it has run


def test_install_by_hand_while_another_thread_imports(tmp_path):
    (tmp_path / "triton.py").write_text(LIBRARY.format("3.9.0") + BODY)
    code = "import autopatch, test_imports; autopatch.uninstall(); test_imports.install_during_an_import()"
    assert "declined" in python(code, cwd=tmp_path).stderr


@pytest.mark.harmless
@pytest.mark.parametrize("text", ["", "__version__ = '3.9.0'", "__version__ = '0.1'"])
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_module_that_only_shares_a_name_is_left_alone_in_silence(name, text, tmp_path):
    (tmp_path / f"{name}.py").write_text(text)
    code = f"import {name}, autopatch; print(*{{patch.state for patch in autopatch.status()}} - {{'disabled'}})"
    child = python(code, cwd=tmp_path, AUTOPATCH_STRICT=1)
    assert (child.stdout, child.stderr) == ("waiting\n", "")


@pytest.mark.slow
def test_a_lazy_torch_loads_only_at_its_first_use_and_is_then_patched():
    code = """
        import importlib.util, sys
        spec = importlib.util.find_spec("torch")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(torch)
        import multiprocessing.spawn, autopatch
        autopatch.status()
        assert "torch.nn" not in sys.modules
        torch.ones(1)
        assert ("fork-guard", "applied") in [patch[:2] for patch in autopatch.status()]
    """
    assert python(code).stderr == ""


@pytest.mark.slow
@pytest.mark.harmless
def test_a_running_program_outlives_the_packages_files(tmp_path):
    shutil.copytree(Path(autopatch.__file__).parent, tmp_path / "autopatch")
    code = """
        import shutil, torch, autopatch, support, torch_support
        model = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        model(torch.ones(2)), autopatch.mark_ready()
        shutil.rmtree("autopatch")
        support.on_thread(setattr, torch._dynamo.config, "recompile_limit", 1)
        with torch._dynamo.config.patch(recompile_limit=2):
            print([model(torch.ones(size)).sum().item() for size in (3, 4)], torch_support.tuned().run(None, 1))
        print(autopatch.__file__)
    """
    child = python(code, cwd=tmp_path)
    assert child.stdout == f"[6.0, 8.0] 32\n{tmp_path / 'autopatch' / '__init__.py'}\n"
    assert "no longer recorded" not in child.stderr


def race(first, second):
    def import_once_the_first_has_begun():
        while first not in sys.modules:
            threading.Event().wait(0.001)
        import_module(second)

    faulthandler.dump_traceback_later(4 * LONG, exit=True)
    task = Task(import_once_the_first_has_begun)
    import_module(first)
    task.result(4 * LONG)
    assert "declined" not in states().values()
    assert states()["autotune-lock" if "triton" in (first, second) else "compile-once"] == "applied"


@pytest.mark.slow
@pytest.mark.harmless
@pytest.mark.matrix
def test_importing_dynamo_first_lets_threads_import_any_part():
    code = """
        import importlib, torch._dynamo, support
        parts = "_dynamo.utils _dynamo.backends.common _inductor.compile_fx _inductor.compile_fx _dynamo.guards".split()
        support.together(len(parts), lambda index: importlib.import_module("torch." + parts[index]), 120)
    """
    assert python(code, "-W", TRITON_ENABLES_THE_GIL).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("pair", [("torch", "triton"), ("triton", "torch"), ("torch._dynamo", "torch._dynamo.utils")])
def test_real_imports_from_two_threads(pair):
    arguments = dict(zip(("first", "second"), pair, strict=True))
    ours = call(race, arguments, check=False)
    if "DeadlockError" in ours.stderr and "DeadlockError" in call(race, arguments, check=False, AUTOPATCH=0).stderr:
        pytest.skip("this Python refuses that pair of imports on stock too")
    assert ours.returncode == 0, ours.stderr
