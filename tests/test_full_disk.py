"""A cache folder that is full or read-only costs a compile its caching, and not its life."""

import errno
import os
import re
import sys

import pytest
import sample_kernels
import torch
import triton
from support import call, messages, restart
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
