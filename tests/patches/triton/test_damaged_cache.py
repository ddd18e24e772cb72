"""Triton's cache folder after a crash, and while another process clears it."""

import os
import shutil
import sysconfig

import pytest
import sample_kernels
import torch
import triton
from support import fork, messages, restart
from torch_support import TRITON, Timer, fake_gpu
from triton.backends.nvidia.compiler import CUDABackend

pytestmark = pytest.mark.slow
DAMAGES = {
    "empty": lambda path: os.truncate(path, 0),
    "cut off": lambda path: os.truncate(path, path.stat().st_size * 2 // 3),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


def launch():
    """Returns the winner and its binary."""
    fake_gpu()
    configs = [triton.Config({"B": block}) for block in (16, 32)]
    jit = triton.jit(sample_kernels.write_block_size.fn)
    kernel = triton.autotune(configs, ["n"], do_bench=Timer(), cache_results=True)(jit)
    binary = kernel[(1,)](torch.zeros(1), 3).asm["cubin"]
    return kernel.best_config.kwargs, binary


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["__grp__*", "write_block_size.json", "*.cubin", "*.autotune.json"])
@pytest.mark.on_stock("JSONDecodeError")
def test_a_damaged_entry_is_made_again_with_one_warning(pattern, damage, tmp_path, caplog):
    restart(TRITON_CACHE_DIR=tmp_path)
    healthy = fork(launch)()
    damaged = list(tmp_path.glob(f"*/{pattern}"))
    for path in damaged:
        DAMAGES[damage](path)
    assert launch() == launch() == healthy
    said = messages(caplog)
    assert said and len(set(said)) == len(said) and all(any(str(p) in message for p in damaged) for message in said)


@pytest.mark.harmless
def test_a_healthy_entry_is_not_touched(tmp_path, caplog):
    restart(TRITON_CACHE_DIR=tmp_path)
    healthy = fork(launch)()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    assert fork(launch)() == healthy
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert launch() == healthy
    assert messages(caplog) == []


@pytest.mark.harmless
@pytest.mark.parametrize("obstacle", ["a file", "a loop of links"])
def test_a_copy_of_a_cache_works_where_the_original_cannot_be_reached(obstacle, tmp_path):
    """Triton's listings have absolute paths. The tests may run as root, whom no permission stops."""
    restart(TRITON_CACHE_DIR=(original := tmp_path / "original"))
    healthy = fork(launch)()
    original.rename(tmp_path / "copy")
    original.touch() if obstacle == "a file" else original.symlink_to(original)
    restart(TRITON_CACHE_DIR=tmp_path / "copy")
    assert launch() == healthy


@(pytest.mark.harmless if TRITON >= (3, 8) else pytest.mark.on_stock("Unknown key: 'cubin'"))
def test_a_binary_that_has_gone_is_built_again(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path)
    healthy = fork(launch)()
    for path in tmp_path.glob("*/*.cubin"):
        path.unlink()
    assert launch() == healthy


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.on_stock("hung or crashed")
def test_a_damaged_launcher_library_is_built_again(damage, tmp_path, caplog):
    source = """
        #include <Python.h>
        static char padding[100000] = {1};
        static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", padding};
        PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
    """

    def load():
        from triton.runtime.build import compile_module_from_src

        return compile_module_from_src(source, "launcher").__name__

    restart(TRITON_CACHE_DIR=tmp_path)
    fork(load)()
    (library,) = tmp_path.glob(f"*/launcher{sysconfig.get_config_var('EXT_SUFFIX')}")
    DAMAGES[damage](library)
    assert load() == "launcher"
    assert [str(library) in message for message in messages(caplog)] == [True]


@pytest.mark.on_stock("JSONDecodeError")
def test_four_processes_start_together_on_one_damaged_cache(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path)
    healthy = fork(launch)()
    for path in tmp_path.glob("*/*"):
        DAMAGES["cut off"](path)
    assert [result() for result in [fork(launch) for _ in range(4)]] == [healthy] * 4


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.skipif(TRITON < (3, 5), reason="serial"))])
@pytest.mark.on_stock("FileNotFoundError")
def test_the_folder_is_cleared_during_a_compile(threads, tmp_path):
    def clear_once(*args, **kwargs):
        if to_clear:
            shutil.rmtree(to_clear.pop(), ignore_errors=True)
        return make_cubin(*args, **kwargs)

    restart(TRITON_CACHE_DIR=tmp_path / "cache", AUTOPATCH_COMPILE_THREADS=threads)
    to_clear, make_cubin, CUDABackend.make_cubin = [tmp_path / "cache"], CUDABackend.make_cubin, clear_once
    assert launch()[0] == {"B": 32}


@pytest.mark.harmless
def test_another_missing_file_is_an_error_at_once(tmp_path):
    tries, CUDABackend.make_cubin = [], lambda *args, **kwargs: tries.append(None) or open("/no/ptxas")  # noqa: SIM115
    restart(TRITON_CACHE_DIR=tmp_path, AUTOPATCH_COMPILE_THREADS=1)
    with pytest.raises(FileNotFoundError):
        launch()
    assert len(tries) == 1
