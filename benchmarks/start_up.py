"""`python -c pass` and `import torch`. Needs valgrind, uv and a package index."""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from statistics import median

from .measure import OURS, ROOT, STOCK, environment, show

IMPORT_TORCH = """
import sys, time
start = time.perf_counter()
import torch
seconds = time.perf_counter() - start
import resource
print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, int("torch._dynamo" in sys.modules))
"""


def run(*command, contender=OURS, **variables):
    env = environment(contender, **variables)
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=True)


def bare_start(folder, *install, **variables):
    """Instructions and modules in a new environment that holds these packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    if install:
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *install)
    modules = int(run(python, "-c", "import sys; print(len(sys.modules))", **variables).stdout)
    counter = "valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"
    counted = run(*counter, python, "-c", "pass", PYTHONHASHSEED=0, **variables)
    return int(re.search(r"Collected : (\d+)", counted.stderr)[1]), modules


def main():
    with tempfile.TemporaryDirectory() as scratch:
        bare, ours = bare_start(Path(scratch, "bare")), bare_start(Path(scratch, "ours"), ROOT)
        peer = bare_start(Path(scratch, "peer"), "autowrapt", "wrapt", AUTOWRAPT_BOOTSTRAP="nothing")
    show("python -c pass, instructions: autopatch", ours[0] / bare[0], 1.05, f"bare: {bare[0] / 1e6:.1f} M")
    show("python -c pass, instructions: autowrapt", peer[0] / bare[0])
    show("python -c pass, more modules: autopatch", ours[1] - bare[1], 2)
    show("python -c pass, more modules: autowrapt", peer[1] - bare[1])

    def import_torch(contender):
        return list(map(float, run(sys.executable, "-c", IMPORT_TORCH, contender=contender).stdout.split()))

    pairs = [(import_torch(OURS), import_torch(STOCK)) for _ in range(31)]
    stock_seconds = median(off[0] for _, off in pairs)
    show("import torch, time", median(on[0] / off[0] for on, off in pairs), 1.03, f"stock: {stock_seconds:.2f} s")
    show("import torch, more MB", median(on[1] - off[1] for on, off in pairs), 5)
    show("import torch, imports dynamo", max(on[2] for on, _ in pairs), 0)
