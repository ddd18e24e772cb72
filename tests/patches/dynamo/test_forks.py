"""A child that is forked while another thread compiles or imports."""

import builtins
import signal
import sys
from importlib import import_module

import pytest
import torch
from support import Pause, Task, fork
from torch_support import Backend, new_function

import autopatch
import autopatch.patches

X = torch.ones(2)
CHILD_HUNG = "EOFError"


def in_child(function):
    def before_the_alarm():
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(5)
        return function()

    return fork(before_the_alarm)()


def error_of(function, *args):
    with pytest.raises(autopatch.AutopatchError) as error:
        function(*args)
    return str(error.value)


@pytest.mark.on_stock(CHILD_HUNG)
def test_a_child_of_a_compile_runs_warm_calls_and_gets_an_error_for_a_cold_one():
    warm, cold = (torch.compile(new_function(), backend="eager") for _ in range(2))
    warm(X)
    task = Task(torch.compile(new_function(), backend=Backend(pause := Pause())), X)
    with pause:
        assert in_child(lambda: warm(X).tolist()) == [2, 2]
        error = in_child(lambda: error_of(cold, X))
    assert "forked while another thread was compiling" in error
    assert "Let the warm-up end before the fork" in error
    assert task.result().tolist() == [2, 2]


@pytest.mark.harmless
def test_a_child_compiles_if_it_was_forked_after_the_compile_or_by_it():
    cold = torch.compile(new_function(), backend="eager")
    backend = Backend(lambda: in_child(lambda: torch._dynamo.convert_frame.compile_lock.acquire(False)))
    Task(torch.compile(new_function(), backend=backend), X).result()
    assert backend.seen == [True]
    assert in_child(lambda: cold(X).tolist()) == [2, 2]


def begin_import(package, folder):
    (folder / "slow.py").write_text("pause_in_import()\nis_whole = True\n")
    package.__path__.append(str(folder))
    builtins.pause_in_import = Pause()
    Task(import_module, f"{package.__name__}.slow")
    return builtins.pause_in_import


@pytest.mark.on_stock(CHILD_HUNG)
def test_a_part_of_torch_that_was_half_imported_gives_the_same_error(tmp_path):
    with begin_import(sys.modules["torch._dynamo"], tmp_path):
        assert "forked" in in_child(lambda: error_of(import_module, "torch._dynamo.slow"))


@pytest.mark.on_stock(CHILD_HUNG)
def test_a_file_of_ours_that_was_half_imported_is_imported_again(tmp_path):
    with begin_import(autopatch.patches, tmp_path):
        assert in_child(lambda: import_module("autopatch.patches.slow").is_whole)
