"""report, explain and the message at a limit hit."""

import gc
import json
import multiprocessing
import weakref

import pytest
import torch
from support import NOTHING_REPORTED, call, fork, messages, on_thread, python, restart
from torch._dynamo import config
from torch_support import Backend, new_function, per_context, tuned

import autopatch
from autopatch.core import events

LIMIT = "dynamo.recompile_limit"


def assign(value):
    config.recompile_limit = value


def compile_sizes(count):
    function = torch.compile(new_function(), backend="eager", dynamic=False)
    for size in range(2, 2 + count):
        function(torch.ones(size))


def hit_the_limit():
    on_thread(compile_sizes, 5, name="gpu-thread")


def test_a_limit_hit_is_explained_once():
    stderr = call(hit_the_limit, AUTOPATCH_RECOMPILE_LIMIT=2).stderr
    assert stderr.count("autopatch:") == 1
    for fact in (
        "autopatch: <lambda> (",
        "hit recompile_limit on thread gpu-thread",
        "Limit in force: 2, set by AUTOPATCH_RECOMPILE_LIMIT",
        "size mismatch at index 0",
        "To raise the limit, set AUTOPATCH_RECOMPILE_LIMIT.",
    ):
        assert fact in stderr[stderr.index("autopatch:") :]


def assign_on_one_worker_and_compile_on_another():
    assign(1)
    on_thread(assign, 64, name="loader")
    hit_the_limit()


@per_context
def test_a_workers_assignment_that_did_not_arrive_is_named():
    stderr = call(assign_on_one_worker_and_compile_on_another).stderr
    assert "on thread loader set it to 64" in stderr
    assert "AUTOPATCH_SHARE=all" in stderr


def test_the_accumulated_limit_and_the_hard_failure(caplog):
    restart(AUTOPATCH_ACCUMULATED_RECOMPILE_LIMIT=2, AUTOPATCH_FAIL_ON_RECOMPILE_LIMIT_HIT=1)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compile_sizes(3)
    assert ["set AUTOPATCH_ACCUMULATED_RECOMPILE_LIMIT." in message for message in messages(caplog)] == [True]


def rule():
    found = autopatch.explain(LIMIT)
    assert found.value == config.recompile_limit
    return found.value, found.rule


@per_context
def test_explain_names_each_rule():
    assert rule() == (8, "default")
    restart(AUTOPATCH_RECOMPILE_LIMIT=20)
    assert str(autopatch.explain("dynamo.cache_size_limit")) == f"{LIMIT} = 20, set by AUTOPATCH_RECOMPILE_LIMIT"
    backend = Backend(rule)
    on_thread(lambda: (assign(25), torch.compile(new_function(), backend=backend))[1])(torch.ones(1))
    assert backend.seen == [(25, "raised")]
    assign(30)
    assert on_thread(rule) == (30, "shared")
    assert autopatch.explain(LIMIT).origin == f"{__file__}:{assign.__code__.co_firstlineno + 1} on thread MainThread"
    assert on_thread(lambda: (assign(40), rule(), on_thread(rule))[1:]) == ((40, "own"), (40, "inherited"))
    with config.patch(recompile_limit=50):
        assert rule() == (50, "patch")


@pytest.mark.fresh(TORCHINDUCTOR_FORCE_DISABLE_CACHES=1)
@pytest.mark.harmless
def test_explain_a_forced_value_and_an_unknown_name():
    assert autopatch.explain("inductor.force_disable_caches")[1:3] == (True, "forced")
    with pytest.raises(autopatch.AutopatchError, match=f"Did you mean {LIMIT}"):
        autopatch.explain("dynamo.recompile_limt")


@pytest.mark.on_stock("KeyError: 'dynamo.recompile_limit'")
def test_the_report_holds_it_all_as_json(tmp_path):
    restart(AUTOPATCH_RECOMPILE_LIMIT=2, AUTOPATCH_STORE=f"file://{tmp_path}/store")
    config.verbose = True
    compile_sizes(3)
    autopatch.pin("nobody.*", B=1)
    autopatch.pin(pinned := tuned(lambda x, n, B: B), B=16)
    for kernel in (tuned(), tuned(), pinned):
        kernel.run(None, 1)
    report = autopatch.report()
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report["patches"] == [patch._asdict() for patch in autopatch.status()]
    settings = {setting["name"]: (setting["value"], setting["origin"]) for setting in report["settings"]}
    assert settings[LIMIT] == (2, "AUTOPATCH_RECOMPILE_LIMIT")
    assert settings["dynamo.verbose"][1].startswith(__file__)
    assert [(entry["compiles"], entry["limit_hits"]) for entry in report["functions"]] == [(2, 1)]
    assert [(hit["limit"], hit["value"]) for hit in report["limit_hits"]] == [("recompile_limit", 2)]
    counts = [(k["tuned"], k["adopted"], k["pinned"], k["tuning_seconds"] > 0) for k in report["kernels"]]
    assert counts == [(1, 1, 0, True), (0, 0, 1, False)]
    assert ["nobody.*" in pin for pin in report["unmatched_pins"]] == [True]


@pytest.mark.harmless
def test_a_quiet_process_reports_no_setting():
    compile_sizes(2)
    assert autopatch.report()["settings"] == []


@per_context
@pytest.mark.on_stock(NOTHING_REPORTED)
def test_the_report_shows_other_threads_assignments():
    on_thread(assign, 3, name="loader")
    (setting,) = autopatch.report()["settings"]
    assert setting["value"] == 3
    assert setting["rule"] == "other thread"
    assert setting["origin"].split()[-1] == "loader"


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_the_report_is_bounded_and_keeps_nothing_alive():
    assign(1)
    x, function = torch.ones(7), torch.compile(new_function(), backend="eager", dynamic=False)
    function(torch.ones(2)), function(x)
    for number in range(events.MOST_ENTRIES + 50):
        (kernel := tuned(lambda x, n, B: B)).base_fn.__name__ = f"kernel_{number}"
        kernel.run(x, 1)
    reference = weakref.ref(x)
    del x
    gc.collect()
    kernels = autopatch.report()["kernels"]
    assert reference() is None
    assert len(kernels) == events.MOST_ENTRIES + 1
    assert kernels[-1]["tuned"] == 50
    assert fork(autopatch.report)()["kernels"] == []


def tune():
    tuned().run(None, 1)


def parent_with_an_idle_and_a_busy_child():
    for method, work in (("spawn", hit_nothing), ("fork", tune)):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()


def hit_nothing():
    assert torch.ones(1) == 1


def test_at_exit_on_stderr():
    child = python("import torch._dynamo.config as c; c.recompile_limit = 9", AUTOPATCH_REPORT=1)
    assert child.stdout == ""
    assert f"setting: {LIMIT} = 9 (shared: <string>:1 on thread MainThread)" in child.stderr


@pytest.mark.on_stock("FileNotFoundError")
def test_at_exit_in_files_that_skip_idle_children(tmp_path):
    call(parent_with_an_idle_and_a_busy_child, AUTOPATCH_REPORT=tmp_path / "{x}/{rank}-{pid}.json", RANK=3)
    reports = {path.name: json.loads(path.read_text()) for path in (tmp_path / "{x}").iterdir()}
    assert sorted(len(report["kernels"]) for report in reports.values()) == [0, 1]
    assert all(name == f"3-{report['pid']}.json" for name, report in reports.items())
