"""`mark_ready`, `watch` and `autopatch report --fail-on`."""

import contextlib
import gc
import json
import os
import time
from types import SimpleNamespace

import pytest
import torch
from support import NOTHING_REPORTED, fork, messages, on_thread, python, restart
from torch_support import Backend, Timer, new_function, tuned

import autopatch
from autopatch import cli
from autopatch.core import stalls


def call_with(*sizes, backend="eager"):
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    for size in sizes:
        autopatch.mark_ready() if size == "ready" else function(torch.ones(size))
    return function


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_after_the_mark_each_compile_warns_with_its_cause(caplog):
    call_with(2, 3, "ready", 2, 3, 4)
    (warning,) = messages(caplog)
    assert "stall after mark_ready(): compile of" in warning
    assert "actual 4" in warning
    assert [event["after_ready"] for event in autopatch.report()["events"][-3:]] == [False, False, True]


def test_there_are_at_most_ten_warnings_a_minute_and_every_stall_is_counted(caplog, monkeypatch):
    kernel = tuned()
    autopatch.mark_ready()
    for key in range(30):
        kernel.run(None, key)
    assert ["further stalls give no warning" in message for message in messages(caplog)] == [False] * 9 + [True]
    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
    kernel.run(None, 30)
    assert len(messages(caplog)) == 11
    assert autopatch.report()["stalls"] == 31


def test_a_forked_worker_inherits_the_mark_and_none_of_the_stalls():
    function = call_with(2, "ready", 3)

    def serve(size):
        function(torch.ones(size))
        return autopatch.report()["stalls"]

    assert [fork(serve, size)() for size in (2, 3, 4)] == [0, 0, 1]


@pytest.mark.harmless
def test_the_calls_do_nothing_when_autopatch_is_off():
    code = """
        import autopatch, torch_support
        autopatch.mark_ready()
        with autopatch.watch() as events:
            torch_support.tuned().run(None, 1)
        print(events, autopatch.report()["ready_at"])
    """
    child = python(code, AUTOPATCH=0)
    assert child.stdout == "[] None\n"
    assert "autopatch" not in child.stderr


def test_watch_collects_its_own_blocks_events_from_every_thread():
    kernel = tuned()
    kernel.run(None, 0)
    with autopatch.watch() as outer:
        on_thread(kernel.run, None, 1, name="worker")
        with autopatch.watch() as inner:
            kernel.run(None, 1), kernel.run(None, 2)
    kernel.run(None, 3)
    assert [(event["thread"], event["cause"]) for event in outer] == [
        ("worker", "new key: n=1"),
        ("MainThread", "new key: n=2"),
    ]
    assert inner == outer[1:]


def rejected():
    function = call_with(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        function(torch.ones(2))
        with pytest.raises(RuntimeError, match="Detected recompile"):
            function(torch.ones(3))


def test_a_call_that_the_stance_rejects_is_recorded():
    with autopatch.watch() as events:
        rejected()
    assert [event["outcome"] for event in events] == ["compiled", "rejected"]


def test_a_rejected_call_has_one_cause_and_is_nowhere_called_a_stall(tmp_path, caplog, capsys):
    function = call_with(2, 4, "ready")
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="Detected recompile"):
        function(torch.ones(3))
    assert ["rejected call after mark_ready()" in message for message in messages(caplog)] == [True]
    assert "\n" not in autopatch.report()["events"][-1]["cause"]
    text = report_text(tmp_path, capsys)
    assert "had a call rejected" in text
    assert "Longest stalls" not in text


def report_text(folder, capsys):
    (folder / "report.json").write_text(json.dumps(autopatch.report()))
    assert cli.main(["report", str(folder)]) == 0
    return capsys.readouterr().out


def gate(folder, gates, *options):
    return cli.main(["report", "--fail-on", gates, *map(str, options), str(folder)])


def test_with_no_mark_there_are_causes_and_advice_but_no_stalls_and_the_gate_asks_for_one(tmp_path, capsys):
    call_with(2, 3, 4)
    text = report_text(tmp_path, capsys)
    assert "Stalls:    0 " in text
    assert "actual 4" in text
    assert "dynamic_sources" in text
    assert (gate(tmp_path, "stall"), gate(tmp_path, "limit")) == (1, 0)
    assert "mark_ready()" in capsys.readouterr().err


def test_a_time_on_the_command_line_stands_for_the_mark(tmp_path, capsys):
    function, kernel = call_with(2, 3), tuned()
    kernel.run(None, 1)
    ready = time.time() + 1e-5
    function(torch.ones(3)), report_text(tmp_path, capsys)
    assert gate(tmp_path, "stall", "--ready-at", ready) == 0
    function(torch.ones(2, dtype=torch.int64)), kernel.run(None, 2), report_text(tmp_path, capsys)
    assert gate(tmp_path, "stall", "--json", "--ready-at", ready) == 3
    job = json.loads(capsys.readouterr().out)
    assert job["stalls"] == 2
    assert job["retunings"][0]["stalls"] == {"n": 1}
    assert ["(int64[2])" in row["advice"] for row in job["advice"]] == [True, False]
    for wrong in (ready * 1000, "nan", "noon", -1):
        with pytest.raises(SystemExit, match="2"):
            gate(tmp_path, "stall", "--ready-at", wrong)


@pytest.mark.parametrize(("unmarked", "status"), [("the parent", 0), ("a sibling", 1)])
def test_each_process_needs_a_mark_unless_it_only_warms_up_for_its_children(unmarked, status, tmp_path):
    def save(name, *sizes):
        call_with(*sizes)
        assert autopatch.report()["events"]
        (tmp_path / name).write_text(json.dumps(autopatch.report()))

    save("1.json", 2) if unmarked == "the parent" else fork(save, "1.json", 2)()
    fork(save, "2.json", 2, "ready")()
    assert gate(tmp_path, "stall") == status


@pytest.mark.parametrize("switch", ["force_eager", "eager_on_recompile", "disable"])
def test_no_gate_passes_a_job_in_which_nothing_ran_compiled(switch, tmp_path, capsys):
    def work():
        setattr(torch._dynamo.config, switch, True) if switch == "disable" else torch.compiler.set_stance(switch)
        call_with(2, "ready", 3)
        assert autopatch.report()["ready_at"]
        return autopatch.report()

    (tmp_path / "report.json").write_text(json.dumps(fork(work)()))
    assert [gate(tmp_path, name) for name in ("stall", "limit", "failure")] == [1, 1, 1]
    assert "nothing ran compiled" in capsys.readouterr().err


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("work", ["a compile", "a tuning"])
def test_work_that_is_cut_short_is_a_stall(work, error):
    def stop(*args, **kwargs):
        raise error

    autopatch.mark_ready()
    with autopatch.watch() as events, pytest.raises(error):
        call_with(2, backend=stop) if work == "a compile" else tuned(timer=Failing(error)).run(None, 1)
    assert [event["outcome"] for event in events] == ["interrupted"]
    assert autopatch.report()["stalls"] == 1


class Failing(Timer):
    def __call__(self, call, quantiles):
        raise self.favourite


WORKER = """
import os, signal, torch, autopatch
def backend(graph, inputs):
    if inputs[0].numel() == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return graph.forward
model = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
model(torch.ones(2)), autopatch.mark_ready(), model(torch.ones(SIZE))
"""
SUPERVISOR = """
    import os, subprocess, sys
    for size in "72222":
        worker = os.environ["WORKER"].replace("SIZE", size)
        if os.environ["HOW"] == "exec":
            subprocess.run([sys.executable, "-c", worker])
        elif pid := os.fork():
            os.waitpid(pid, 0)
        else:
            sys.exit(exec(worker))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fork", pytest.param("exec", marks=pytest.mark.matrix)])
def test_a_worker_that_was_killed_in_a_compile_fails_the_gate_after_four_replacements(how, tmp_path):
    python(SUPERVISOR, HOW=how, WORKER=WORKER, AUTOPATCH_REPORT=tmp_path / "report.json")
    assert gate(tmp_path, "stall") == 3


@pytest.mark.parametrize("why", ["not installed", "limit-report"])
def test_the_calls_say_when_they_see_nothing(why, caplog):
    autopatch.uninstall() if why == "not installed" else restart(AUTOPATCH_DISABLE=why)
    autopatch.mark_ready()
    with autopatch.watch():
        pass
    assert [why in message for message in messages(caplog)] == [True, True]


@pytest.mark.parametrize("patch", [pytest.param("limit-report", marks=pytest.mark.harmless), "jit-report"])
def test_a_gate_does_not_pass_a_process_that_recorded_no_compiles(patch, tmp_path, capsys):
    restart(AUTOPATCH_DISABLE=patch)
    call_with("ready", 2)
    report_text(tmp_path, capsys)
    assert cli.main(["report", "--fail-on", "stall", str(tmp_path)]) == 1
    assert f"{patch} was disabled" in capsys.readouterr().err


def failing():
    with contextlib.suppress(Exception):
        call_with(2, backend=Backend(lambda: 1 / 0))


def at_the_limit():
    restart(AUTOPATCH_RECOMPILE_LIMIT=1)
    call_with(2, 3, "ready")


def eager():
    function = call_with(2, "ready")
    torch.compiler.set_stance("eager_on_recompile")
    function(torch.ones(3))


JOBS = {
    "recompiles before the mark": (lambda: call_with(2, 3, "ready", 3), []),
    "a first call after the mark": (lambda: call_with("ready", 2), ["stall"]),
    "a limit hit": (at_the_limit, ["limit", "uncompiled"]),
    "a failure": (lambda: (failing(), call_with(2, "ready")), ["failure"]),
    "a rejection": (lambda: (rejected(), autopatch.mark_ready()), ["failure"]),
    "an eager call": (eager, ["uncompiled"]),
}


@pytest.mark.parametrize("job", JOBS)
def test_each_gate_fails_for_its_own_cause_alone(job, tmp_path):
    work, failing_gates = JOBS[job]
    (tmp_path / "report.json").write_text(json.dumps(fork(lambda: (work(), autopatch.report())[1])()))
    for name in ("stall", "limit", "failure", "uncompiled"):
        assert gate(tmp_path, name) == (3 if name in failing_gates else 0), name
    assert gate(tmp_path, "Stall, limit,failure,uncompiled") == (3 if failing_gates else 0)


def test_a_stall_that_was_still_running_when_the_process_was_killed_fails_the_gate(tmp_path):
    def write_the_last_report():
        (tmp_path / "report.json").write_text(json.dumps(autopatch.report()))

    call_with("ready", 2, backend=Backend(write_the_last_report))
    assert cli.main(["report", "--fail-on", "stall", str(tmp_path)]) == 3


@pytest.mark.harmless
def test_a_job_with_no_report_and_a_misspelt_gate_have_statuses_of_their_own(tmp_path, capsys):
    assert cli.main(["report", "--fail-on", "stall", str(tmp_path)]) == 1
    assert "has no *.json file" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", "--fail-on", "stal", str(tmp_path)])


def test_switching_autopatch_off_for_children_leaves_this_process_as_it_is():
    os.environ["AUTOPATCH"] = "0"
    autopatch.pin(kernel := tuned(), B=64)
    assert kernel.run(None, 1) == 64
    call_with(1, "ready", 2)
    assert autopatch.report()["stalls"] == 1


@pytest.mark.harmless
def test_a_rejected_call_keeps_no_more_objects_than_on_stock():
    def growth():
        function = call_with(1)
        torch.compiler.set_stance("fail_on_recompile")
        counts = []
        for _ in range(2):
            for _ in range(200):
                with contextlib.suppress(RuntimeError):
                    function(torch.ones(2))
            gc.collect()
            counts.append(len(gc.get_objects()))
        return counts[1] - counts[0]

    assert fork(growth)() <= fork(lambda: (autopatch.uninstall(), growth())[1])() + 20
