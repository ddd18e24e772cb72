"""Real installs into new environments, which borrow torch and the build backend from this one."""

import json
import shutil
import sys
import sysconfig
import venv

import pytest
from support import ROOT, TRITON_ENABLES_THE_GIL, run

pytestmark = pytest.mark.slow

OTHER_KINDS = ("sdist", "git", "editable")
CHECK = """
import sys, triton
hook = sys.modules.get("_autopatch_hook")
print(hasattr(triton.runtime.Autotuner.run, "serialized"), bool(hook) and hook.__file__.startswith(sys.prefix))
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    for name in ("autopatch", "sitecustomize_hook"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add all"]):
        run(*git, *command, cwd=tree)
    run(sys.executable, "-m", "hatchling", "build", cwd=tree)
    return {
        "wheel": [*tree.glob("dist/*.whl")],
        "sdist": [*tree.glob("dist/*.tar.gz")],
        "git": [f"git+{tree.as_uri()}"],
        "editable": ["-e", tree],
    }


@pytest.fixture
def interpreter(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    # A folder named in a .pth file is importable, but its own .pth files are not read.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "env/bin/python"


def installer(tool, interpreter, action):
    if tool == "pip":
        return [interpreter, "-m", "pip", "--disable-pip-version-check", action]
    return [sys.executable, "-m", "uv", "--no-cache", "pip", action, "--python", interpreter]


@pytest.mark.parametrize("tool", [pytest.param("pip", marks=pytest.mark.matrix), "uv"])
@pytest.mark.parametrize("kind", ["wheel", *(pytest.param(kind, marks=pytest.mark.matrix) for kind in OTHER_KINDS)])
def test_install_arms_the_hook_and_uninstall_leaves_nothing(sources, interpreter, tool, kind):
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed" if tool == "pip" else "--quiet"]
    run(*installer(tool, interpreter, "install"), *flags, *sources[kind])
    assert run(interpreter, "-c", CHECK).stdout == "True True\n"
    assert run(interpreter.with_name("autopatch"), "--version").stdout.startswith("autopatch 0.")
    run(*installer(tool, interpreter, "uninstall"), *["--yes"] * (tool == "pip"), "autopatch")
    after = run(interpreter, "-W", TRITON_ENABLES_THE_GIL, "-c", CHECK)
    assert after.stdout == "False False\n"
    assert after.stderr == ""


@pytest.mark.matrix
def test_a_target_install_needs_the_hook_folder_and_the_doctor_says_so(sources, interpreter, tmp_path):
    target = tmp_path / "env/target"
    run(*installer("pip", interpreter, "install"), "--no-deps", "--no-index", "--target", target, *sources["wheel"])
    assert run(interpreter, "-c", CHECK, PYTHONPATH=target).stdout == "False False\n"
    doctor = run(interpreter, "-m", "autopatch", "doctor", "--json", check=False, PYTHONPATH=target)
    assert doctor.returncode == 1
    assert f"Add {target / 'sitecustomize_hook'} to PYTHONPATH" in json.loads(doctor.stdout)["hook"]["advice"]
    assert run(interpreter, "-c", CHECK, PYTHONPATH=target / "sitecustomize_hook").stdout == "True True\n"
