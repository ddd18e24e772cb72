"""Programs that work on stock give the same output and exit status with autopatch."""

import gc
import importlib
import json
import os
import signal
import sys
import tempfile

import pytest
from support import output_of, python, start

pytestmark = [pytest.mark.harmless, pytest.mark.slow]


def run_all(module):
    """Prints each program's output. Each runs in a fork, which ends as a script would."""
    programs, results = importlib.import_module(module).programs(), {}
    gc.freeze()  # or each fork would spend seconds on collecting torch at its exit
    for name, program in programs.items():
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        if (child := os.fork()) == 0:
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
            signal.alarm(25)  # less than any of our waits
            program()
            sys.exit()
        status = os.waitpid(child, 0)[1]
        output.seek(0)
        results[name] = status, output.read().partition("nanobind: leaked")[0]  # Triton 3.9, of what is frozen
    print(json.dumps(results))


@pytest.mark.parametrize("module", ["written_programs", pytest.param("generated_programs", marks=pytest.mark.matrix)])
def test_programs(module):
    children = [start(run_all, {"module": module}, AUTOPATCH=on, PYTHONHASHSEED=0, PYTHONUNBUFFERED=1) for on in (0, 1)]
    stock, ours = (json.loads(output_of(child).splitlines()[-1]) for child in children)
    assert {name: result for name, result in stock.items() if result[0] or not result[1]} == {}, "must work on stock"
    assert {name: (stock[name], ours[name]) for name in stock if ours[name] != stock[name]} == {}


def test_imports():
    code = """
        import importlib, importlib.util, pickle, pkgutil, sys
        spec = importlib.util.find_spec("triton")
        print(spec.origin, spec.loader.is_package("triton"), "triton" in sys.modules)
        spec.loader = importlib.util.LazyLoader(spec.loader)
        spec.loader.exec_module(sys.modules.setdefault("triton", importlib.util.module_from_spec(spec)))
        import torch, torch._dynamo.utils as utils, triton
        for module in (torch, utils, triton.runtime, triton):
            print(type(module.__loader__).__name__, type(module.__spec__.loader).__name__)
        print(len(pkgutil.get_data("torch._dynamo", "utils.py")), len(pickle.dumps(utils.__spec__)))
        print(importlib.reload(torch.compiler).is_compiling(), torch.compile(abs, backend="eager")(-torch.ones(1)))
    """
    stock, ours = (python(code, AUTOPATCH=on) for on in (0, 1))
    assert ours.stdout == stock.stdout
    assert ours.stderr == stock.stderr
