"""What runs at interpreter start. These tests need no torch: an empty package of that name triggers the hook."""

import pytest
from support import ROOT, python

HOOK_FOLDER = ROOT / "sitecustomize_hook"
LOADED = "import sys; print(*sorted(name for name in sys.modules if 'autopatch' in name or name == 'wrapt'))"


@pytest.fixture
def libraries(tmp_path):
    for name in ("torch", "triton"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"print('{name} runs')")
    return tmp_path


@pytest.mark.harmless
def test_start_up_loads_one_module_and_says_nothing():
    child = python(LOADED, "-W", "error", AUTOPATCH_RECOMPILE_LIMIT="abc", AUTOPATCH_TYPO=1)
    assert child.stdout == "_autopatch_hook\n"
    assert child.stderr == ""


def test_the_finder_is_added_once():
    assert python("import sys; print(sum(type(f).__name__ == 'Trigger' for f in sys.meta_path))").stdout == "1\n"


@pytest.mark.harmless
def test_looking_torch_up_loads_nothing(libraries):
    code = f"import importlib.util; print(importlib.util.find_spec('torch').origin); {LOADED}"
    assert python(code, cwd=libraries).stdout.split() == [str(libraries / "torch/__init__.py"), "_autopatch_hook"]


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_importing_a_library_loads_autopatch_and_leaves_its_own_loader(libraries, name):
    code = f"import {name} as m; print(type(m.__loader__).__name__, type(m.__spec__.loader).__name__); {LOADED}"
    words = python(code, cwd=libraries).stdout.split()
    assert words[:4] == [name, "runs", "SourceFileLoader", "SourceFileLoader"]
    assert "autopatch.lifecycle.registry" in words


@pytest.mark.harmless
@pytest.mark.parametrize("off", ["0", " False ", "OFF", "no", '"0"'])
def test_off_ignores_every_other_variable(libraries, off):
    code = "import torch, autopatch; autopatch.install(); print({patch.state for patch in autopatch.status()})"
    child = python(code, cwd=libraries, AUTOPATCH=off, AUTOPATCH_RECOMPILE_LIMIT="abc", AUTOPATCH_TYPO=1)
    assert child.stdout == "torch runs\n{'disabled'}\n"
    assert child.stderr == ""


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("value", ["abc", "-1"])
def test_a_bad_value_fails_the_import_before_the_library_runs_and_can_be_mended(libraries, name, value):
    code = f"""
        import os
        try:
            import {name}
        except RuntimeError as error:
            print(error)
        del os.environ["AUTOPATCH_RECOMPILE_LIMIT"]
        import {name}
    """
    assert python(code, cwd=libraries, AUTOPATCH_RECOMPILE_LIMIT=value).stdout.splitlines() == [
        f"AUTOPATCH_RECOMPILE_LIMIT='{value}' is not valid: expected a whole number, 0 or more",
        f"{name} runs",
    ]


def test_an_unknown_variable_warns_once_or_fails_if_strict(libraries):
    warning = "AUTOPATCH_RECOMPILE_LIMT is not a variable that autopatch knows. Did you mean AUTOPATCH_RECOMPILE_LIMIT?"
    assert python("import torch, triton", cwd=libraries, AUTOPATCH_RECOMPILE_LIMT=9).stderr.count(warning) == 1
    strict = python("import torch", cwd=libraries, check=False, AUTOPATCH_RECOMPILE_LIMT=9, AUTOPATCH_STRICT=1)
    assert f"AutopatchError: {warning}" in strict.stderr


def test_the_hook_folder_arms_it_and_runs_the_other_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs runs')")
    code = "import sitecustomize, _autopatch_hook; print(sitecustomize.__file__, _autopatch_hook.armed)"
    child = python(code, "-S", PYTHONPATH=f"{HOOK_FOLDER}:{HOOK_FOLDER}:{tmp_path}")
    assert child.stdout == f"theirs runs\n{tmp_path / 'sitecustomize.py'} True\n"


@pytest.mark.harmless
@pytest.mark.parametrize("name", ["autopatch.py", "autopatch/__init__.py"])
@pytest.mark.parametrize("imports", ["torch, autopatch", "autopatch, torch, triton"])
def test_a_program_may_have_a_module_of_its_own_named_autopatch(libraries, name, imports):
    (libraries / name).parent.mkdir(exist_ok=True)
    (libraries / name).write_text("WHOSE = 'mine'")
    child = python(f"import {imports}; print(autopatch.WHOSE, type(torch.__loader__).__name__)", cwd=libraries)
    assert child.stdout.endswith("mine SourceFileLoader\n")
