"""Each compile and tuning leaves an event, and the report admits what does not run compiled."""

import contextlib
import functools
import gc
import json
import logging
import os
import time
import weakref

import pytest
import torch
from support import NOTHING_REPORTED, messages, on_thread, python, restart
from torch_support import Backend, miss_together, new_function, tuned

import autopatch
from autopatch import cli
from autopatch.core import events

X = torch.ones(2)


def found(*fields):
    return [tuple(event[field] for field in fields) for event in autopatch.report()["events"]]


def test_an_event_says_when_who_why_and_how_it_ended_and_warm_calls_add_none():
    function, kernel = torch.compile(new_function(), backend="eager", dynamic=False), tuned()
    autopatch.report(), events.latest.clear(), events.slowest.clear()
    began = time.time()
    for _ in range(2):
        function(X), on_thread(function, torch.ones(3), name="pool-1"), kernel.run(None, 1), kernel.run(None, 2)
    assert found("kind", "thread", "outcome") == [
        ("compile", "MainThread", "compiled"),
        ("compile", "pool-1", "compiled"),
        *[("tuning", "MainThread", "tuned")] * 2,
    ]
    first, second, third, fourth = (cause for (cause,) in found("cause"))
    assert first == "first call"
    assert third == "first call"
    assert fourth == "new key: n=2"
    assert "size mismatch at index 0. expected 2, actual 3" in second
    assert all(
        began <= start + 0.001 and start + seconds <= time.time() for start, seconds in found("start", "seconds")
    )


def test_a_thread_that_waits_for_anothers_compile_has_an_event_too():
    function = torch.compile(new_function(), backend="eager")
    [task.result() for task in miss_together([lambda: function(X)] * 2)]
    assert sorted((outcome, waited > 0.02) for outcome, waited in found("outcome", "waited")) == [
        ("compiled", True),
        ("shared", True),
    ]


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_the_latest_and_the_slowest_are_kept():
    tuned(lambda x, n, B: time.sleep(0.02)).run(None, 0)
    kernel = tuned()
    for n in range(1500):
        kernel.run(None, n)
    causes = [cause for (cause,) in found("cause")]
    assert len(causes) <= 1100
    assert found("seconds")[0][0] > 0.05
    assert causes[-1] == "new key: n=1499"


def looping(x):
    for _ in range(3):
        if x.sum() > 0:
            x = x + 1
    return x


def broken_in_two(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x


def no_compiler():
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("function", "options", "suppress", "expected"),
    [
        (new_function(), {"backend": Backend(no_compiler)}, False, [("failed", 2, "no compiler")]),
        (new_function(), {"backend": Backend(no_compiler)}, True, [("failed", 1, "no compiler")]),
        (broken_in_two, {"backend": "eager", "fullgraph": True}, False, [("failed", 2, "graph_break")]),
        (looping, {"backend": "eager"}, False, [("skipped", 1, "")]),
    ],
    ids=["raised", "suppressed", "fullgraph", "a break in a loop"],
)
@pytest.mark.on_stock(NOTHING_REPORTED)
def test_what_does_not_run_compiled_is_named_with_its_reason(function, options, suppress, expected):
    torch._dynamo.config.suppress_errors = suppress
    for _ in range(2):
        with contextlib.suppress(Exception):
            torch.compile(function, **options)(X)
    (row,), ((outcome, count, words),) = autopatch.report()["not_compiled"], expected
    assert row["outcome"] == outcome
    assert row["count"] == count
    assert row["function"].split()[0] == function.__name__
    assert words in row["reason"] and row["reason"]


def test_a_graph_break_is_counted_and_an_empty_rest_is_no_alarm():
    torch.compile(broken_in_two, backend="eager")(X)
    report = autopatch.report()
    assert sum(function["graph_breaks"] for function in report["functions"]) == 1
    assert report["not_compiled"] == []


def test_a_tuning_that_fails_is_named():
    with pytest.raises(ZeroDivisionError):
        tuned(lambda x, n, B: B // n).run(None, 0)
    assert [(row["outcome"], row["reason"][:17]) for row in autopatch.report()["not_compiled"]] == [
        ("failed", "ZeroDivisionError")
    ]


def decorated(func):
    @functools.wraps(func)
    def wrapper(*args, **kwargs):
        return func(*args, **kwargs)

    return wrapper


class Encoder(torch.nn.Module):
    @decorated
    def forward(self, x):
        return x + 1


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (Encoder, "Encoder"),
        (lambda: torch.nn.Sequential(torch.nn.ReLU()), "Sequential"),
        (lambda: decorated(looping), "looping"),
    ],
)
@pytest.mark.on_stock(NOTHING_REPORTED)
def test_a_wrapper_gets_the_name_that_its_user_knows_and_nothing_is_kept_alive(make, label):
    thing, x = make(), torch.ones(2)
    torch.compile(thing, backend="eager")(x)
    first = autopatch.report()["functions"][0]
    assert first["labels"] == [label]
    assert first["function"].split()[0] == ("forward" if isinstance(thing, torch.nn.Module) else "wrapper")
    references = weakref.ref(thing), weakref.ref(x)
    del thing, x
    torch.compiler.reset(), gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(("level", "lines"), [("INFO", 4), pytest.param("", 0, marks=pytest.mark.harmless)])
def test_a_printable_line_at_each_start_and_end_and_only_if_asked_for(level, lines, caplog):
    logging.getLogger().setLevel(logging.INFO)
    restart(AUTOPATCH_LOG=level, RANK=3)
    on_thread(lambda: (torch.compile(new_function(), backend="eager")(X), tuned().run(None, 1)), name="a\n\x1b[2J")
    where = f"in pid {os.getpid()}, rank 3, on thread a\\n\\x1b[2J"
    assert [where in message for message in messages(caplog)] == [True] * lines


def test_the_loggers_level_is_enough_to_get_each_event_as_a_dict(caplog):
    logging.getLogger("autopatch").setLevel(logging.INFO)
    with autopatch.watch() as watched:
        torch.compile(new_function(), backend="eager")(X), tuned().run(None, 1)
    assert [record.running["kind"] for record in caplog.records if hasattr(record, "running")] == ["compile", "tuning"]
    assert [record.event for record in caplog.records if hasattr(record, "event")] == watched
    assert watched == autopatch.report()["events"][-2:]


def test_the_lines_are_printed_where_logging_is_not_set_up():
    child = python("import torch_support as s; s.tuned().run(None, 1)", AUTOPATCH_LOG="info")
    assert child.stderr.count("autopatch: tuning of torch_support.block_size took") == 1


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_a_variable_that_came_too_late_is_named_once(caplog):
    os.environ["AUTOPATCH_RECOMPILE_LIMIT"] = "64"
    function = torch.compile(new_function(), backend="eager", dynamic=False)
    for size in range(2, 12):
        function(torch.ones(size))
    late, hit = messages(caplog)
    assert "LIMIT=64 came too late" in late
    assert "Set it before" in hit
    assert "To raise" not in hit


def test_the_trace_has_a_row_for_each_process_and_thread_and_replaces_no_report(tmp_path, capsys):
    tuned().run(None, 1), on_thread(tuned().run, None, 1, name='a "thread"')
    paths = [tmp_path / f"{host}.json" for host in "ab"]
    for path in paths:
        path.write_text(json.dumps(autopatch.report() | {"host": path.stem}))
    assert cli.main(["report", "--trace", str(tmp_path / "trace"), *map(str, paths)]) == 0
    pieces = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    rows = {(piece["pid"], piece["tid"]): piece["args"]["name"] for piece in pieces if piece["name"] == "thread_name"}
    slices = [rows[piece["pid"], piece["tid"]] for piece in pieces if piece["ph"] == "X" and piece["ts"] >= 0]
    assert len(rows) == 4
    assert slices == ["MainThread", 'a "thread"'] * 2
    before = paths[0].read_text()
    assert cli.main(["report", "--trace", *map(str, paths)]) == 1
    assert paths[0].read_text() == before
