"""AUTOPATCH_REPORT=FILE while a job runs, and after it was killed."""

import contextlib
import errno
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import Pause, Task, fork, messages, our_calls, python, restart, wait_until
from torch_support import Backend, new_function, tuned

import autopatch
from autopatch import cli
from autopatch.reports import writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


def tunings(path):
    return sum(kernel["tuned"] for kernel in json.loads(path.read_text())["kernels"]) if path.exists() else 0


def tune_and_end(count=1):
    for key in range(count):
        tuned().run(None, key)
    writer._end()
    return os.getpid()


def owners(folder):
    return {file.name: json.loads(file.read_text())["pid"] for file in folder.glob("*.json")}


@pytest.mark.on_stock("the awaited state never came")
def test_a_killed_process_leaves_its_compiles_hits_and_tunings(path):
    def work():
        restart(AUTOPATCH_REPORT=path, AUTOPATCH_RECOMPILE_LIMIT=1)
        function = torch.compile(new_function(), backend="eager", dynamic=False)
        function(torch.ones(2)), function(torch.ones(3)), tuned().run(None, 1)
        signal.pause()

    child = fork(work)
    wait_until(lambda: tunings(path))
    os.kill(child.pid, signal.SIGKILL)
    report = json.loads(path.read_text())
    assert [(entry["compiles"], entry["compile_seconds"] > 0) for entry in report["functions"]] == [(1, True)]
    assert [hit["value"] for hit in report["limit_hits"]] == [1]
    assert [winner["config"].partition(",")[0] for winner in report["winners"]] == ["B=32"]


@pytest.mark.on_stock("the awaited state never came")
def test_it_is_replaced_once_an_interval_with_no_handler_or_visible_thread(path, monkeypatch):
    def state():
        return threading.enumerate(), [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]

    resting, go_on, before = [], threading.Semaphore(0), state()
    clock = type("Clock", (), {"sleep": lambda seconds: (resting.append(seconds), go_on.acquire())})
    monkeypatch.setattr(writer, "time", clock)
    restart(AUTOPATCH_REPORT=path)
    (kernel := tuned()).run(None, 0)
    autopatch.mark_ready()
    wait_until(lambda: resting)
    kernel.run(None, 1)  # the first stall is written at once
    first = path.read_text()
    with path.open() as reader:
        for key in range(2, 50):
            kernel.run(None, key)
        assert resting == [1.0]
        assert path.read_text() == first
        assert state() == before
        go_on.release()
        wait_until(lambda: tunings(path) == 50)
        assert reader.read() == first


@pytest.mark.harmless
def test_warm_calls_are_the_same_with_it(path):
    def calls(**variables):
        restart(**variables)
        function, kernel = torch.compile(new_function(), backend="eager"), tuned()
        for _ in range(2):
            found = our_calls(lambda: (function(torch.ones(2)), kernel.run(None, 1)))
        return found

    assert fork(calls)() == calls(AUTOPATCH_REPORT=path)


@pytest.mark.on_stock("KeyError: 'report.json'")
def test_processes_that_clash_add_their_pid_and_a_later_job_takes_the_name_back(path):
    restart(AUTOPATCH_REPORT=path)
    pids = [finish() for finish in [fork(tune_and_end, 20) for _ in range(6)]] + [fork(tune_and_end)()]
    found = owners(path.parent)
    assert found == {"report.json" if pid == found["report.json"] else f"report.{pid}.json": pid for pid in pids}
    restart(_AUTOPATCH_REPORT_SINCE=time.time())
    assert fork(tune_and_end)() == owners(path.parent)["report.json"]


def test_a_live_process_of_another_job_keeps_its_file(path):
    restart(AUTOPATCH_REPORT=path)
    tune_and_end()
    restart(_AUTOPATCH_REPORT_SINCE=time.time())
    other = fork(tune_and_end)()
    assert owners(path.parent) == {"report.json": os.getpid(), f"report.{other}.json": other}


@pytest.mark.on_stock("the awaited state never came")
def test_the_file_follows_a_rank_that_comes_late_and_outlasts_its_group(tmp_path, monkeypatch):
    restart(AUTOPATCH_REPORT=tmp_path / "{rank}.json")
    tuned().run(None, 1)
    wait_until((tmp_path / "0.json").exists)
    os.environ["RANK"] = "3"
    tuned().run(None, 1)
    wait_until((tmp_path / "3.json").exists)
    del os.environ["RANK"]
    tune_and_end()
    assert list(owners(tmp_path)) == ["3.json"]
    assert tunings(tmp_path / "3.json") == 3


@pytest.mark.on_stock("the awaited state never came")
def test_a_full_disk_gives_one_warning_and_keeps_the_last_report(path, caplog):
    def full(*args):
        tries.append(args)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    restart(AUTOPATCH_REPORT=path)
    tuned().run(None, 1)
    wait_until(lambda: tunings(path))
    tries, os.replace = [], full
    tuned().run(None, 1)
    wait_until(lambda: tries)
    tune_and_end()
    assert messages(caplog) == [f"autopatch: AUTOPATCH_REPORT: cannot write {path}: No space left on device"]
    assert list(path.parent.iterdir()) == [path]
    assert tunings(path) == 1


def test_a_link_stays_a_link_and_a_pipe_gets_one_report(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path)
    fork(lambda: (restart(AUTOPATCH_REPORT=link), tune_and_end()))()
    assert link.is_symlink()
    assert tunings(path) == 1
    os.mkfifo(pipe := tmp_path / "pipe")
    fork(lambda: (restart(AUTOPATCH_REPORT=pipe), tune_and_end(3)))
    assert tunings(Path(pipe)) == 3


@pytest.mark.parametrize("kind", ["compile", "tuning"])
@pytest.mark.on_stock("the awaited state never came")
def test_work_is_listed_as_running_while_it_lasts(kind, path):
    def running():
        return json.loads(path.read_text())["running"] if path.exists() else []

    restart(AUTOPATCH_REPORT=path)
    pause, began = Pause(), time.time()
    function, kernel = torch.compile(new_function(), backend=Backend(pause)), tuned(lambda x, n, B: pause(B))
    task = Task(lambda: function(torch.ones(2)) if kind == "compile" else kernel.run(None, 1), name="request-7")
    with pause:
        wait_until(running)
        (entry,) = running()
    task.result()
    assert entry["kind"] == kind
    assert entry["thread"] == "request-7"
    assert began <= entry["start"] <= time.time()
    wait_until(lambda: not running())


def new_job(path, keys):
    restart(AUTOPATCH_REPORT=path, _AUTOPATCH_REPORT_SINCE=time.time(), _AUTOPATCH_REPORT_PID=os.getpid())
    tune_and_end(keys)


def test_three_earlier_runs_reports_are_kept_where_a_glob_for_json_does_not_find_them(path):
    for keys in range(1, 6):
        fork(new_job, path, keys)()
    kept = {file.name: tunings(file) for file in path.parent.iterdir()}
    assert kept == {"report.json": 5, "report.json.1": 4, "report.json.2": 3, "report.json.3": 2}


def test_a_process_that_did_nothing_displaces_nothing(path):
    fork(new_job, path, 2)()
    python("import torch", AUTOPATCH_REPORT=path)
    assert {file.name: tunings(file) for file in path.parent.iterdir()} == {"report.json": 2}


@pytest.mark.parametrize("gate", ["stall", "limit", "failure"])
def test_a_gate_fails_though_the_process_is_killed_as_soon_as_the_call_returns(gate, path):
    def work():
        restart(AUTOPATCH_REPORT=path, AUTOPATCH_RECOMPILE_LIMIT=1 if gate == "limit" else 8)
        writer.INTERVAL = 60
        function = torch.compile(new_function(), backend="eager", dynamic=False)
        function(torch.ones(2))
        wait_until(path.exists)
        autopatch.mark_ready()
        torch.compiler.set_stance("fail_on_recompile" if gate == "failure" else "default")
        with contextlib.suppress(RuntimeError):
            function(torch.ones(3))
        os.kill(os.getpid(), signal.SIGKILL)

    os.waitpid(fork(work).pid, 0)
    assert cli.main(["report", "--fail-on", gate, str(path)]) == cli.GATE_FAILED
