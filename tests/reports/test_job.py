"""`autopatch report`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from inductor_support import Machine
from support import ROOT, fork, python, restart, run
from torch_support import Timer, miss_together, new_function, tuned

import autopatch
from autopatch import cli

# As autopatch wrote it before reports had times and winners. Every later one must open it.
EARLY = {
    "version": "0.1.0",
    "pid": 41,
    "rank": None,
    "patches": [{"name": "own-frames", "state": "applied", "reason": ""}],
    "settings": [{"name": "dynamo.verbose", "value": True, "rule": "shared", "origin": "a.py:1 on thread MainThread"}],
    "functions": [{"function": "f (a.py:3)", "compiles": 8, "duplicates_avoided": 0, "limit_hits": 1}],
    "limit_hits": [
        {
            "function": "f (a.py:3)",
            "thread": "MainThread",
            "limit": "recompile_limit",
            "value": 8,
            "source": "left at torch's default",
            "last_failed_guard": "0/7: n == 7\x1b[2J",
        }
    ],
    "kernels": [{"kernel": "a.k", "tuned": 2, "pinned": 0, "adopted": 0, "first": 0, "tuning_seconds": 1.5}],
    "unmatched_pins": ["pins.toml, pin 1 (a.gone)"],
}


def command(*arguments):
    return run(sys.executable, "-m", "autopatch", "report", *arguments, check=False)


def saved(folder, reports):
    for number, report in enumerate(reports):
        (folder / f"{number}.json").write_text(json.dumps(report))
    return [folder / f"{number}.json" for number in range(len(reports))]


def test_one_answer_for_three_ranks(tmp_path):
    def rank(number):
        restart(RANK=number, AUTOPATCH_RECOMPILE_LIMIT=3 if number else 2)
        function = torch.compile(new_function(), backend="eager", dynamic=False)
        for size in (2, 3, 4):
            function(torch.ones(size))
        tuned(timer=Timer(64 if number else 16)).run(None, 1), tuned(lambda x, n, B: B).run(None, 1)
        Machine(tmp_path / str(number), 4096 if number else 8).launch(index=number)
        return autopatch.report()

    reports = [fork(rank, number)() for number in range(3)]
    files = saved(tmp_path, reports)
    job = json.loads(command("--json", *files, files[0]).stdout)
    assert [(hit["value"], hit["processes"], hit["needed_at_least"]) for hit in job["limit_hits"]] == [(2, [0], 3)]
    assert job["compile_seconds"] == pytest.approx(sum(report["compile_seconds"] for report in reports), abs=1e-4)
    assert [(row["compiles"], 0 < row["compile_seconds"] <= job["compile_seconds"]) for row in job["functions"]] == [
        (8, True)
    ]
    assert job["differing_settings"] == [{"name": "dynamo.recompile_limit", "values": {"2": [0], "3": [1, 2]}}]
    assert {row["kernel"]: list(row["configs"].values()) for row in job["differing_winners"]} == {
        "inductor:triton_red_fused_sum": [[0], [1, 2]],
        "torch_support.block_size": [[0], [1, 2]],
    }
    assert [row["tuned"] for row in job["kernels"]] == [3, 3, 3]
    table = command(*files).stdout
    for fact in ("in rank 0\n", "size mismatch", "ranks 1-2", "AUTOPATCH_RECOMPILE_LIMIT=16", "AUTOPATCH_PINS="):
        assert fact in table


@pytest.mark.harmless
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_early_report_opens_without_torch(tmp_path, encoding):
    (path := tmp_path / "r.json").write_text(json.dumps(EARLY, indent=2), encoding=encoding, newline="\r\n")
    table = python(
        f"import sys, autopatch.cli as c; c.main(['report', {str(path)!r}]); assert 'torch' not in sys.modules"
    )
    for fact in (
        "Compiling: not recorded",
        "Tuning:    1.5 s",
        "in pid 41",
        "7\\x1b[2J",
        "a.gone",
        "RECOMPILE_LIMIT=64",
    ):
        assert fact in table.stdout


@pytest.mark.harmless
def test_no_lower_limit_is_suggested_than_the_variable_has(tmp_path):
    hit = EARLY["limit_hits"][0] | {"source": "assigned for every thread at a.py:2 on thread MainThread"}
    report = EARLY | {"limit_hits": [hit], "variables": {"AUTOPATCH_RECOMPILE_LIMIT": "512"}}
    assert "AUTOPATCH_RECOMPILE_LIMIT=" not in command(*saved(tmp_path, [report])).stdout


@pytest.mark.harmless
def test_a_limit_from_code_and_a_pin_that_one_rank_used(tmp_path):
    hit = EARLY["limit_hits"][0] | {"source": "assigned for every thread at a.py:2 on thread MainThread"}
    table = command(
        *saved(tmp_path, [EARLY, EARLY | {"limit_hits": [hit], "unmatched_pins": [], "settings": []}])
    ).stdout
    assert "outranks the variable" in table
    assert "a.gone" not in table
    assert "(default)" in table


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        ("", "not JSON"),
        ("version = 1", "not JSON"),
        ("[1]", "it cannot be [1]"),
        ('{"ok": true}', "it has no 'version'"),
        (json.dumps(EARLY)[:-9], "not JSON"),
        (json.dumps(EARLY | {"functions": [{"function": "f"}]}), "an entry of 'functions' has no 'compiles'"),
        (json.dumps(EARLY | {"rank": "one"}), "'rank' cannot be \"one\""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_no_report_is_named(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "bad").write_text(content)
    child = command(*saved(tmp_path, [EARLY]), tmp_path / "bad")
    assert child.returncode == 1
    assert child.stdout == ""
    assert len(child.stderr.splitlines()) == 1
    assert child.stderr.startswith(f"autopatch: {tmp_path / 'bad'} ")
    assert complaint in child.stderr


@pytest.mark.harmless
@pytest.mark.parametrize(
    ("table", "field", "value"),
    [
        *(("limit_hits", "value", value) for value in (10**30, True, 1.5)),
        *(("limit_hits", "limit", value) for value in ("x; rm -rf", "")),
        *(("functions", "compiles", value) for value in (-1, 10**400)),
        *(("functions", "compile_seconds", value) for value in (float("nan"), float("inf"), 10**400, -1)),
        ("settings", "value", float("nan")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_absurd_number_or_name_is_a_clear_error(table, field, value, tmp_path, capsys):
    (tmp_path / "r").write_text(json.dumps(EARLY | {table: [EARLY[table][0] | {field: value}]}))
    assert cli.main(["report", str(tmp_path / "r")]) == 1
    assert f"{field!r} cannot be" in capsys.readouterr().err


def text_for(work, folder, capsys):
    cli.main(["report", *map(str, saved(folder, [fork(lambda: (work(), autopatch.report())[1])()]))])
    return capsys.readouterr().out


def with_a_break(x):
    x = x + 1
    print(end="")
    return x


def test_it_shows_each_graph_break_and_how_near_a_function_is_to_its_limit(tmp_path, capsys):
    function = torch.compile(with_a_break, backend="eager", dynamic=False)
    text = text_for(lambda: [function(torch.ones(size)) for size in range(2, 9)], tmp_path, capsys)
    assert "7 of 8" in text
    assert f"test_job.py:{with_a_break.__code__.co_firstlineno + 2}  " in text
    assert "6 like this one:" in text


def test_a_compile_and_the_threads_that_waited_for_it_are_one_stall(tmp_path, capsys):
    def work():
        function = torch.compile(new_function(), backend="eager")
        [task.result() for task in miss_together([lambda: function(torch.ones(2))] * 4)]

    text = text_for(work, tmp_path, capsys)
    assert text.count(" s at ") == 1
    assert "3 more threads waited for it" in text


@pytest.mark.harmless
def test_it_ends_quietly_on_a_closed_pipe(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    line = sys.executable, "-m", "autopatch", "report", *saved(tmp_path, [EARLY])
    child = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    assert child.returncode == 0
    assert child.stderr == b""


@pytest.mark.harmless
def test_a_report_that_the_last_0_1_wrote_opens_whole(tmp_path):
    path = ROOT / "tests/reports/written_by_0_1.json"
    child = command("--json", "--trace", tmp_path / "trace", "--fail-on", "limit,failure", path)
    job, report = json.loads(child.stdout), json.loads(path.read_text())
    assert child.returncode == 3
    assert child.stderr.count("--fail-on") == 2
    for table, name in (("functions", "function"), ("kernels", "kernel"), ("not_compiled", "reason")):
        assert {row[name] for row in job[table]} == {row[name] for row in report[table]}
    assert len(job["slowest_events"]) == len(report["events"])
    assert [row["about"] for row in job["advice"]] == ["embed (app.py:6)", "torch_support.block_size"]


@pytest.mark.harmless
def test_a_report_that_0_2_wrote_opens_whole_and_keeps_the_advice_that_needs_no_new_facts(tmp_path):
    path = ROOT / "tests/reports/written_by_0_2.json"
    child = command("--json", "--trace", tmp_path / "trace", "--fail-on", "stall,limit,failure", path)
    job, report = json.loads(child.stdout), json.loads(path.read_text())
    assert (child.returncode, child.stderr.count("--fail-on")) == (3, 3)
    assert job["stalls"] == report["stalls"]
    for table, name in (("functions", "function"), ("kernels", "kernel"), ("limit_hits", "function")):
        assert {row[name] for row in job[table]} == {row[name] for row in report[table]}
    advice = " ".join(row["advice"] for row in job["advice"])
    assert all(words in advice for words in ("modes are per thread", "4 times for a new n", "no tested remedy"))
    assert job["variables"]["AUTOPATCH_RECOMPILE_LIMIT"] == "16"
    assert "app.py:8" in command(path).stdout
    assert command("--fail-on", "uncompiled", path).returncode == 1
