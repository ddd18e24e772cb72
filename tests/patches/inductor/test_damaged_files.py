"""Inductor's cache folder after a crash, and while another process clears it."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import Task, fork, messages, restart, wait_until
from torch._inductor import codecache, config, cpp_builder
from torch.utils._filelock import FileLock

pytestmark = pytest.mark.slow
SOURCE = 'extern "C" { char padding[200000] = {1}; int answer() { return 41 + padding[0]; } }'


def use(folder):
    restart(TORCHINDUCTOR_CACHE_DIR=folder)
    config.cpp.vec_isa_ok = False  # saves the builds that probe the CPU


def load_library():
    return codecache.CppCodeCache.load(SOURCE).answer()


def cut(path, share):
    os.truncate(path, int(path.stat().st_size * share))


@pytest.mark.on_stock("too short|hung or crashed|EOFError")
@pytest.mark.parametrize("share", [0, 0.3])
def test_four_processes_start_together_on_a_library_that_is_cut_off(share, tmp_path):
    use(tmp_path)
    fork(load_library)()
    (library,) = tmp_path.glob("*/*.so")
    cut(library, share)
    assert [result() for result in [fork(load_library) for _ in range(4)]] == [42] * 4


@pytest.mark.on_stock("too short|invalid ELF|hung or crashed|EOFError")
def test_a_real_sigkill_while_the_linker_writes(tmp_path):
    def build():
        os.setpgid(0, 0)
        return codecache.CppCodeCache.load(large).answer()

    use(tmp_path)
    large = SOURCE.replace("200000", "200000000")  # so that writing it takes a while
    builder = fork(build).pid
    wait_until(lambda: list(tmp_path.glob("*/*.so")))
    os.killpg(builder, signal.SIGKILL), os.waitpid(builder, 0)
    (library,) = tmp_path.glob("*/*.so")
    assert library.read_bytes()[:4] != b"\x7fELF", "the linker had finished"
    assert fork(build)() == 42


@pytest.mark.harmless
def test_a_library_that_another_process_is_writing_is_left_alone(tmp_path):
    use(tmp_path)
    fork(load_library)()
    (library,) = tmp_path.glob("*/*.so")
    whole, inode = library.read_bytes(), library.stat().st_ino
    with FileLock(str(tmp_path / "locks" / f"{library.name.partition('.')[0]}.lock")), library.open("wb") as writing:
        loading = Task(load_library).until_blocked()
        writing.write(whole)
    assert loading.result() == 42
    assert library.stat().st_ino == inode


@pytest.mark.on_stock("CppCompileError|FileNotFoundError")
def test_the_folder_is_cleared_during_a_build(tmp_path, caplog):
    def clear_once(*args, **kwargs):
        if to_clear:
            shutil.rmtree(to_clear.pop())
        return run(*args, **kwargs)

    use(tmp_path / "cache")
    to_clear, run, cpp_builder.run_compile_cmd = [tmp_path / "cache"], cpp_builder.run_compile_cmd, clear_once
    assert load_library() == 42
    assert ["is gone" in message for message in messages(caplog)] == [True]


@pytest.mark.harmless
def test_an_error_in_the_source_comes_through(tmp_path):
    use(tmp_path)
    with pytest.raises(torch._inductor.exc.CppCompileError):
        codecache.CppCodeCache.load("not C++")


@pytest.mark.on_stock("AttributeError|SyntaxError|InductorError")
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cached_graphs_python_is_written_again(share, tmp_path, caplog):
    def run():
        return torch.compile(torch.nn.Flatten(0))(torch.ones(1, 2)).tolist()

    use(tmp_path)
    fork(run)()
    for path in (generated := list(tmp_path.glob("*/*.py"))):
        cut(path, share)
    assert run() == [1, 1]
    assert [str(generated[0]) in message for message in messages(caplog)] == [True]


@pytest.mark.harmless
def test_generated_code_that_a_user_has_edited_stays(tmp_path):
    use(tmp_path)
    Path(codecache.PyCodeCache.write("value = 1000\n")[1]).write_text("value = 2\n")
    assert codecache.PyCodeCache.load("value = 1000\n").value == 2


@pytest.mark.on_stock("JSONDecodeError")
def test_a_best_config_that_is_cut_off_is_a_miss(tmp_path, caplog):
    from torch._inductor.runtime import autotune_cache

    (path := tmp_path / "kernel.best_config").write_text('{"XBLOCK": 1')
    make = autotune_cache.LocalAutotuneCache
    cache = make("autotune") if "cache_id" in make.__init__.__code__.co_varnames else make()
    assert cache.get(str(path)) is None
    assert [str(path) in message for message in messages(caplog)] == [True]
