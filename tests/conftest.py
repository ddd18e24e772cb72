"""Every test runs in a process of its own, since the state under test is process-wide.

That is a fork of pytest, which has torch loaded and warm, or a new interpreter for tests marked `fresh` or `gpu`.
"""

import faulthandler
import functools
import gc
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import support

FOLDERS = sorted({path.parent for path in Path(__file__).parent.rglob("test_*.py")})  # children import tests by name
HAS_TORCH = find_spec("torch") is not None
NEED_NO_TORCH = ("test_hook.py", "test_options.py", "test_pin_files.py")
OWN_ASSERTION = r"^AssertionError(?!: the (pause was never|awaited state never))|DID NOT RAISE"
GPU_VISIBILITY = os.environ.setdefault("_TESTS_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def pytest_addoption(parser):
    parser.addoption("--prove", action="store_true", help="with AUTOPATCH=0: require each regression test to fail")


def pytest_ignore_collect(collection_path):
    if not HAS_TORCH and collection_path.name.startswith("test_") and collection_path.name not in NEED_NO_TORCH:
        return True


def pytest_configure(config):
    sys.path.extend(map(str, FOLDERS))  # so that a file can run alone, though it imports from another
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job begins with it ignored
    caches = tempfile.mkdtemp(prefix="autopatch-tests-")
    config.add_cleanup(functools.partial(shutil.rmtree, caches, ignore_errors=True))
    config.add_cleanup(gc.unfreeze)  # or Triton's bindings report leaks at exit
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",  # CUDA does not survive a fork
        OMP_NUM_THREADS="1",  # nor does OpenMP's pool
        GLOO_SOCKET_IFNAME="lo",
        TRITON_CACHE_DIR=f"{caches}/triton",
        TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor",
        PYTHONPATH=os.pathsep.join(filter(None, [*map(str, FOLDERS), os.environ.get("PYTHONPATH")])),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        starts_python = {"python", "call", "run"} & set(item.function.__code__.co_names) & vars(item.module).keys()
        if not starts_python and not {"slow", "soak", "fresh", "gpu"} & {mark.name for mark in item.iter_markers()}:
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Under --prove, a regression test must fail: by an assertion of its own, or by the error that its mark names."""
    if not item.config.getoption("--prove") or item.get_closest_marker("harmless"):
        return (yield)
    try:
        yield
    except (AssertionError, pytest.fail.Exception) as failure:
        errors = re.findall(r"^(?:[\w.]*(?:Error|Exception|Failed|Empty|Hit)\b|hung or crashed).*", str(failure), re.M)
        last = errors[-1] if errors else "AssertionError"
        expected = [OWN_ASSERTION, *(mark.args[0] for mark in item.iter_markers("on_stock"))]
        if any(re.search(pattern, last) for pattern in expected):
            pytest.xfail("autopatch is off")
        pytest.fail(f"it fails with autopatch off, but for another reason: {last}", pytrace=False)
    pytest.fail("it passes with autopatch off, so it proves nothing. Mark it `harmless` if it guards against harm")


@functools.cache
def warm_up():
    """Pay for torch's lazy imports once, not in every fork."""
    import torch
    import torch._inductor.compile_fx
    import torch._inductor.cudagraph_trees
    import triton  # noqa: F401

    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2))
    gc.freeze()  # or a collection in a fork would copy every page


@functools.cache
def has_gpu():
    code = "import torch; print(torch.cuda.is_available())"
    return shutil.which("nvidia-smi") and "True" in support.python(code, CUDA_VISIBLE_DEVICES=GPU_VISIBILITY).stdout


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if marker := pyfuncitem.get_closest_marker("gpu"):
        if not has_gpu():
            pytest.skip("needs a CUDA GPU")
        support.call(pyfuncitem.obj, arguments, CUDA_VISIBLE_DEVICES=GPU_VISIBILITY, **marker.kwargs)
    elif marker := pyfuncitem.get_closest_marker("fresh"):
        support.call(pyfuncitem.obj, arguments, **marker.kwargs)
    else:
        if HAS_TORCH:
            warm_up()
        patient = pyfuncitem.get_closest_marker("slow") or pyfuncitem.get_closest_marker("soak")
        call_in_fork(pyfuncitem.obj, arguments, support.LONGEST_PROCESS if patient else 6 * support.LONG)
    return True


def call_in_fork(test, arguments, limit):
    with tempfile.TemporaryFile() as outcome, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        child = os.fork()
        if child == 0:
            os.setpgid(0, 0)
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(limit)
            result = "passed", ""
            try:
                test(**arguments)
            except pytest.skip.Exception as why:
                result = "skipped", str(why)
            except BaseException:
                result = "failed", traceback.format_exc()
            pickle.dump(result, outcome)
            for stream in (outcome, sys.stdout, sys.stderr):
                stream.flush()
            os._exit(0)
        try:
            status = os.waitpid(child, 0)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # whatever a failed test left running
        outcome.seek(0)
        verdict, text = pickle.load(outcome) if status == 0 else ("failed", f"hung or crashed (wait status {status})")
    if verdict == "skipped":
        pytest.skip(text)
    if verdict == "failed":
        pytest.fail(text, pytrace=False)
