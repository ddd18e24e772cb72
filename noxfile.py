"""The version matrix: `nox`. It has a row for each release that autopatch/core/versions.py calls tested."""

import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from autopatch.core.versions import TESTED, release

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True

_, FIRST, LAST = TESTED["torch"]
PROVEN_ON = "2.13"  # each stock release has faults of its own, and the tests' marks describe this one's
# (Python, torch). Each torch brings its own Triton, and its CUDA build runs on a CPU too.
ROWS = [
    ("3.10", FIRST),
    *(("3.12", f"2.{minor}") for minor in range(release(FIRST)[1] + 1, release(LAST)[1] + 1)),
    ("3.14t", "2.14"),  # torch 2.16 itself crashes there when threads run compiled code
    *((python, "newest") for python in ("3.13", "3.14", "3.15")),
]


@nox.session
@nox.parametrize("python,torch", ROWS, ids=[f"{python}-{torch}" for python, torch in ROWS])
def tests(session, torch):
    """Arguments after -- go to pytest."""
    try:
        session.install("-e", ".[triton]", *_requirements(session.python, torch))
        # Many tests start new interpreters, which are slow to import a torch without .pyc files.
        folders = map(str, Path(session.virtualenv.location).glob("lib/*/site-packages/torch"))
        session.run("python", "-m", "compileall", "-qq", "-j0", *folders, success_codes=[0, 1])
        session.run("autopatch", "doctor")
        session.run("pytest", "-q", "-n2", "-m", "not soak", *session.posargs)
        if torch == PROVEN_ON:
            session.run("pytest", "-q", "-n2", "--prove", *session.posargs, env={"AUTOPATCH": "0"})
    finally:
        shutil.rmtree(session.virtualenv.location)  # several GB each


def _requirements(python, torch):
    extras = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]
    wanted = {*extras["test"], *(extras["neighbours"] if python == "3.13" else ())}
    wanted.remove("autopatch[triton]")
    if python.endswith("t"):
        wanted -= {"accelerate", "transformers"}  # they need safetensors, which has no free-threaded wheel
    return ["torch" if torch == "newest" else f"torch=={torch}.*", *sorted(wanted)]
