"""The version matrix: `nox`. Each row notes its results in .nox/rows, and `table` puts them into the docs."""

import json
import re
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True

# (Python, torch). Each torch brings its own Triton, and its CUDA build runs on a CPU too.
ROWS = [
    *(("3.11", torch) for torch in ("2.8", "2.9", "2.10", "2.11", "2.12", "2.13")),
    ("3.10", "2.14"),
    ("3.12", "2.15"),
    ("3.14t", "2.14"),  # torch 2.16 itself crashes there when threads run compiled code
    *((python, "newest") for python in ("3.13", "3.14", "3.15")),
]
WITH_NEIGHBOURS = [("3.11", "2.13"), ("3.13", "newest")]
RESULTS, PAGE = Path(".nox/rows"), Path("docs/compatibility.md")


@nox.session
@nox.parametrize("python,torch", ROWS, ids=[f"{python}-{torch}" for python, torch in ROWS])
def tests(session, torch):
    """Arguments after -- go to pytest."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    try:
        session.install("-e", ".[triton]", *_requirements(session.python, torch))
        session.run("python", "-m", "compileall", "-qq", "-j0", *_library_folders(session), success_codes=[0, 1])
        doctor = json.loads(session.run("autopatch", "doctor", "--json", silent=True, stderr=None))
        output = session.run("pytest", "-q", "-n2", *session.posargs, silent=True)
        session.log(outcome := re.search(r"(\d+ passed.*) in ", output)[1])
        row = {"python": session.python, "tests": outcome, **doctor}
        (RESULTS / f"{session.python}-{torch}.json").write_text(json.dumps(row))
    finally:
        shutil.rmtree(session.virtualenv.location)  # several GB each


def _requirements(python, torch):
    extras = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]
    wanted = {*extras["test"], *(extras["neighbours"] if (python, torch) in WITH_NEIGHBOURS else ())}
    wanted.remove("autopatch[triton]")
    if python.endswith("t"):
        wanted.remove("transformers")  # it needs safetensors, which has no free-threaded wheel
    return ["torch" if torch == "newest" else f"torch=={torch}.*", *sorted(wanted)]


def _library_folders(session):
    """Many tests start new interpreters, which are slow to import a torch without .pyc files."""
    return [str(folder) for folder in Path(session.virtualenv.location).glob("lib/*/site-packages/torch")]


@nox.session(python=False)
def table(session):
    rows = [json.loads((RESULTS / f"{python}-{torch}.json").read_text()) for python, torch in ROWS]
    by_release = {".".join(row["versions"]["torch"].split(".")[:2]): row["patches"] for row in rows}
    marks = {"applied": "applied", "not needed": "-"}
    states = [
        [f"`{same[0]['name']}`", *(marks.get(patch["state"], patch["state"]) for patch in same)]
        for same in zip(*by_release.values(), strict=True)
    ]
    runs = [[row["python"], row["versions"]["torch"], row["versions"]["triton"], row["tests"]] for row in rows]
    tables = _markdown(["Patch", *by_release], states), _markdown(["Python", "torch", "Triton", "Tests"], runs)
    generated = "\n\n".join(["<!-- nox -s table -->", *tables, "<!-- end -->"])
    PAGE.write_text(re.sub(r"(?s)<!-- nox -s table -->.*<!-- end -->", generated, PAGE.read_text()))


def _markdown(heading, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, ["---"] * len(heading), *rows))
