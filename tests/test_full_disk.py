"""A cache folder that is full or read-only costs a compile its caching, and not its life."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
import sample_kernels
import torch._inductor.codecache
import triton
from support import call, fork, messages, restart, wait_until
from torch_support import Timer, fake_gpu

pytestmark = pytest.mark.slow


def refuse_new_files(folder, code, *, only_files=False):
    """The tests may run as root, whom no permission stops."""

    def refuse(event, args):
        creates = (event == "os.mkdir" and not only_files) or (event == "open" and args[2] & os.O_CREAT)
        if creates and str(args[0]).startswith(str(folder)) and not os.path.exists(args[0]):
            raise OSError(code, os.strerror(code))

    sys.addaudithook(refuse)


def tune():
    fake_gpu()
    configs, jit = [triton.Config({"B": block}) for block in (16, 32)], triton.jit(sample_kernels.write_block_size.fn)
    kernel = triton.autotune(configs, ["n"], do_bench=Timer(), cache_results=True)(jit)
    assert kernel[(1,)](torch.zeros(1), 3).asm["cubin"]
    return kernel.best_config.kwargs


@pytest.mark.parametrize(("code", "only_files"), [(errno.ENOSPC, True), (errno.EDQUOT, False), (errno.EROFS, False)])
@pytest.mark.on_stock("OSError")
def test_triton_goes_on_with_one_warning(code, only_files, tmp_path, caplog):
    restart(TRITON_CACHE_DIR=tmp_path / "cache", TMPDIR=tmp_path)
    refuse_new_files(tmp_path / "cache", code, only_files=only_files)
    assert tune() == tune() == {"B": 32}
    (warning,) = messages(caplog)
    assert f"{tmp_path / 'cache'} ({os.strerror(code)})" in warning


@pytest.mark.harmless
def test_a_read_only_folder_that_has_everything_is_used_in_silence(tmp_path, caplog):
    restart(TRITON_CACHE_DIR=tmp_path)
    tune(), refuse_new_files(tmp_path, errno.EROFS)
    assert tune() == {"B": 32}
    assert messages(caplog) == []


def test_with_no_room_anywhere_the_error_names_the_variable(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path / "cache")
    refuse_new_files("/", errno.ENOSPC)
    with pytest.raises(OSError) as error:
        tune()
    assert "Set TRITON_CACHE_DIR" in str(error.value)


@pytest.mark.on_stock("NotADirectoryError")
def test_triton_goes_on_for_an_account_with_no_home(tmp_path, caplog):
    restart(TRITON_CACHE_DIR=f"{os.devnull}/.triton/cache", TMPDIR=tmp_path)
    assert tune() == {"B": 32}
    assert len(messages(caplog)) == 1


def test_where_the_spare_folder_fills_up_too_the_error_names_the_variable(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path / "cache")
    refuse_new_files("/", errno.ENOSPC, only_files=True)
    tempfile.tempdir = str(tmp_path)  # or tempfile would try out a file
    with pytest.raises(OSError) as error:
        tune()
    assert "Set TRITON_CACHE_DIR to a folder that has room" in str(error.value)


def tune_and_get_killed(folder):
    refuse_new_files(folder, errno.ENOSPC)
    print(tune(), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


def test_the_spare_folder_is_removed_after_a_signal(tmp_path):
    (temporary := tmp_path / "a '$folder'").mkdir()
    variables = {"TMPDIR": temporary, "TRITON_CACHE_DIR": tmp_path / "full"}
    child = call(tune_and_get_killed, {"folder": tmp_path / "full"}, check=False, **variables)
    assert (child.returncode, child.stdout.strip()) == (-signal.SIGTERM, "{'B': 32}")
    wait_until(lambda: list(temporary.glob("autopatch*")) == [])


def build_library():
    torch._inductor.config.cpp.vec_isa_ok = False  # saves the builds that probe the CPU
    return torch._inductor.codecache.CppCodeCache.load('extern "C" int answer() { return 42; }').answer()


@pytest.mark.on_stock("OSError")
def test_a_read_only_inductor_folder_still_serves_its_libraries(tmp_path, caplog):
    restart(TORCHINDUCTOR_CACHE_DIR=(folder := tmp_path / "cache"), TMPDIR=tmp_path)
    assert fork(build_library)() == 42
    shutil.rmtree(folder / "locks"), (folder / "locks").mkdir()
    refuse_new_files(folder, errno.EROFS)
    os.access = lambda path, mode, stock=os.access: mode != os.W_OK and stock(path, mode)
    assert build_library() == 42
    assert ["set TORCHINDUCTOR_CACHE_DIR" in message for message in messages(caplog)] == [True]
    assert len(list(tmp_path.rglob("*.so"))) == 1


@pytest.mark.on_stock("CppCompileError")
def test_a_build_whose_linker_finds_the_folder_full_is_repeated_elsewhere(tmp_path, caplog):
    def link(command, stock=subprocess.run, **options):
        if str(folder) in str(command):
            raise subprocess.CalledProcessError(1, command, b"ld: final link failed: No space left on device")
        return stock(command, **options)

    restart(TORCHINDUCTOR_CACHE_DIR=(folder := tmp_path / "cache"), TMPDIR=tmp_path)
    subprocess.run = link
    assert build_library() == 42
    assert ["No space left on device" in message for message in messages(caplog)] == [True]


def compile_on_a_full_disk(folder):
    refuse_new_files(folder, errno.ENOSPC)
    assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).sum() == 8
    assert tune() == {"B": 32}


@pytest.mark.on_stock("No space left")
def test_inductor_goes_on_too_and_the_spare_folder_is_removed_at_exit(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    folders = {name: tmp_path / "full" / name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    child = call(compile_on_a_full_disk, {"folder": tmp_path / "full"}, TMPDIR=temporary, **folders)
    assert re.findall(r"or set (\w+) to another folder", child.stderr) == list(folders)
    assert list(temporary.glob("autopatch*")) == []
