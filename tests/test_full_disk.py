"""A cache folder that is full or read-only costs a compile its caching, and not its life."""

import errno
import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest
import sample_kernels
import torch._inductor.codecache
import triton
from support import call, fork, messages, restart
from torch_support import Timer, fake_gpu

pytestmark = pytest.mark.slow


def use_folders(tmp_path, **variables):
    restart(**variables)
    tempfile.tempdir = str(tmp_path)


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
    use_folders(tmp_path, TRITON_CACHE_DIR=tmp_path / "cache")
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
    use_folders(tmp_path, TRITON_CACHE_DIR=tmp_path / "cache")
    refuse_new_files("/", errno.ENOSPC)
    with pytest.raises(OSError) as error:
        tune()
    assert "Set TRITON_CACHE_DIR" in str(error.value)


@pytest.mark.on_stock("NotADirectoryError")
def test_triton_goes_on_for_an_account_with_no_home(tmp_path, caplog):
    use_folders(tmp_path, TRITON_CACHE_DIR=f"{os.devnull}/.triton/cache")
    assert tune() == {"B": 32}
    assert len(messages(caplog)) == 1


def test_where_the_fallback_folder_fills_up_too_the_error_names_the_variable(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path / "cache")
    refuse_new_files("/", errno.ENOSPC, only_files=True)
    tempfile.tempdir = str(tmp_path)  # or tempfile would try out a file
    with pytest.raises(OSError) as error:
        tune()
    assert "Set TRITON_CACHE_DIR to a folder that has room" in str(error.value)


def compiles_in_a_tuning():
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    tune()
    return hits.count(False)


@pytest.mark.parametrize("only_files", [False, True])
@pytest.mark.on_stock("OSError")
def test_the_next_start_finds_tritons_entries_in_the_fallback_folder(only_files, tmp_path):
    def start(is_full):
        is_full and refuse_new_files(tmp_path / "cache", errno.ENOSPC, only_files=only_files)
        return compiles_in_a_tuning()

    use_folders(tmp_path, TRITON_CACHE_DIR=tmp_path / "cache")
    assert [fork(start, is_full)() for is_full in (True, True, False)] == [2, 0, 0]
    restart(TRITON_CACHE_DIR=tmp_path / "another")
    assert compiles_in_a_tuning() == 2


@pytest.mark.parametrize("fault", ["others can write", "another owner", "a link"])
def test_a_fallback_folder_that_is_not_private_is_neither_read_nor_written(fault, tmp_path):
    def tune_on_a_full_disk():
        refuse_new_files(tmp_path / "cache", errno.ENOSPC)
        tune()

    use_folders(tmp_path, TRITON_CACHE_DIR=tmp_path / "cache")
    fork(tune_on_a_full_disk)()
    (fallback,) = tmp_path.glob("autopatch-cache-*")
    if fault == "others can write":
        fallback.chmod(0o777)
    elif fault == "a link":
        fallback.rename(tmp_path / "elsewhere"), fallback.symlink_to(tmp_path / "elsewhere")
    elif os.geteuid() == 0:
        os.chown(fallback, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.raises(AssertionError, match="Set TRITON_CACHE_DIR"):
        fork(tune_on_a_full_disk)()
    assert compiles_in_a_tuning() == 2


def test_a_triton_cache_that_was_moved_still_hits(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path / "built")
    assert fork(compiles_in_a_tuning)() == 2
    (tmp_path / "built").rename(tmp_path / "shipped")
    restart(TRITON_CACHE_DIR=tmp_path / "shipped")
    assert compiles_in_a_tuning() == 0


@pytest.mark.harmless
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_a_listing_that_cannot_be_read_is_a_miss(code, tmp_path):
    def refuse(event, args):
        if event == "open" and "__grp__write" in str(args[0]) and not args[2] & os.O_CREAT:
            raise OSError(code, os.strerror(code))

    restart(TRITON_CACHE_DIR=tmp_path)
    fork(tune)()
    sys.addaudithook(refuse)
    assert compiles_in_a_tuning() == 1  # the winner is on disk


def build_library():
    torch._inductor.config.cpp.vec_isa_ok = False  # saves the builds that probe the CPU
    return torch._inductor.codecache.CppCodeCache.load('extern "C" int answer() { return 42; }').answer()


@pytest.mark.on_stock("OSError")
def test_a_read_only_inductor_folder_still_serves_its_libraries(tmp_path, caplog):
    use_folders(tmp_path, TORCHINDUCTOR_CACHE_DIR=(folder := tmp_path / "cache"))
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

    use_folders(tmp_path, TORCHINDUCTOR_CACHE_DIR=(folder := tmp_path / "cache"))
    subprocess.run = link
    assert build_library() == 42
    assert ["No space left on device" in message for message in messages(caplog)] == [True]


@pytest.mark.harmless
@pytest.mark.parametrize("output", [b"ccache: /var/log/x: Permission denied", b"/tmp/cc1.s: No space left on device"])
def test_a_compilers_error_about_another_file_moves_nothing(output, tmp_path):
    def fail(command, stock=subprocess.run, **options):
        if "main.cpp" in str(command):
            raise subprocess.CalledProcessError(1, command, output)
        return stock(command, **options)

    use_folders(tmp_path, TORCHINDUCTOR_CACHE_DIR=(folder := tmp_path / "cache"))
    subprocess.run = fail
    with pytest.raises(torch._inductor.exc.CppCompileError):
        build_library()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(folder)


def save_artifact(path):
    graph = torch.fx.symbolic_trace(lambda x: (x @ x,))
    artifact = torch._inductor.standalone_compile(graph, [torch.ones(2, 2)], dynamic_shapes="from_example_inputs")
    artifact.save(path=str(path), format="unpacked")


@pytest.mark.harmless
@pytest.mark.parametrize("ranks", ["off", "mpmd"])
def test_an_artifact_is_saved_where_the_user_has_asked_or_not_at_all(ranks, tmp_path):
    use_folders(tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", AUTOPATCH_RANKS=ranks, AUTOPATCH_RANK=1)
    torch._inductor.config.cpp.vec_isa_ok = False
    fork(save_artifact, tmp_path / "saved")()
    assert (tmp_path / "saved/fxgraph").is_dir()
    refuse_new_files(tmp_path / "full", errno.ENOSPC)
    with pytest.raises(OSError):
        save_artifact(tmp_path / "full")


@pytest.mark.on_stock("OSError|InductorError")
def test_each_start_finds_inductors_graphs_in_both_folders(tmp_path):
    def start(is_read_only, *functions):
        is_read_only and refuse_new_files(tmp_path / "cache", errno.EROFS)
        for function in functions:
            assert torch.compile(function)(torch.ones(2, 2)).sum() == 8
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    use_folders(tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")
    torch._inductor.config.cpp.vec_isa_ok = False
    old, new = (lambda x: x @ x), (lambda x: x.t() @ x)
    assert fork(start, False, old)() == 0
    assert fork(start, True, new, old)() == 1
    assert fork(start, True, new, old)() == 2


def compile_on_a_full_disk(folder):
    refuse_new_files(folder, errno.ENOSPC)
    assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).sum() == 8
    assert tune() == {"B": 32}


@pytest.mark.on_stock("No space left")
def test_inductor_goes_on_too_in_one_private_folder(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    folders = {name: tmp_path / "full" / name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    child = call(compile_on_a_full_disk, {"folder": tmp_path / "full"}, TMPDIR=temporary, **folders)
    assert re.findall(r"or set (\w+) to another folder", child.stderr) == list(folders)
    assert [path.stat().st_mode & 0o777 for path in temporary.glob("autopatch*")] == [0o700]
