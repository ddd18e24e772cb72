"""Each piece of advice is given for its cause, and following it ends the stalls."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from support import fork, on_thread, restart
from torch import nn
from torch._dynamo import config
from torch_support import TRITON, Backend, fake_gpu, per_context, tuned

import autopatch
from autopatch.reports import job, job_table


def answer_for(program):
    """The program's result, and `autopatch report`'s summary and text."""

    def run():
        result = program()
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(autopatch.report(), file), file.flush()
            summary = job.summarise([file.name])
        return result, summary, job_table.render(summary)

    return fork(run)()


def assert_advice_works(words, before, after):
    """Each program returns how often it stalled where it should not have."""
    (stalls, summary, text), (stalls_after, _, _) = answer_for(before), answer_for(after)
    assert stalls > 0
    assert stalls_after == 0
    assert [words in row["advice"] for row in summary["advice"]] == [True], text
    assert words in text and "Nothing to change" not in text
    return summary


def serving(warm_up, serve, **options):
    def program():
        function = torch.compile(nn.Linear(4, 4), backend=(backend := Backend()), **options)
        warm_up(function)
        warm = len(backend.graphs)
        ThreadPoolExecutor(1).submit(serve, function).result()
        return len(backend.graphs) - warm

    return program


def rows(*sizes):
    return lambda function: [function(torch.ones(size, 4)) for size in sizes]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_pool_thread_has_another_mode(mode):
    def in_mode(function):
        with mode():
            rows(2)(function)

    assert_advice_works("modes are per thread", serving(in_mode, rows(2)), serving(in_mode, in_mode))


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.name = f"layer {index}"

    def forward(self, x):
        return x + int(self.name[6:])


def limit_hits():
    return len(autopatch.report()["limit_hits"])


def test_layers_share_one_function():
    def run(compile_each):
        model = nn.Sequential(*map(Layer, range(12)))
        for part in model if compile_each else [model]:
            torch.compile(part, backend="eager")(torch.ones(1))
        return limit_hits()

    summary = assert_advice_works("compile the whole model", lambda: run(True), lambda: run(False))
    assert summary["variables"] == {}  # a higher limit would only buy more graphs


def test_different_models_share_one_function(caplog):
    def run(**variables):
        restart(**variables)
        for index in range(12):
            torch.compile(type(f"Model{index}", (Layer,), {})(index), backend="eager")(torch.ones(1))
        assert all("Model0, Model1" in message for message in caplog.messages if "autopatch" in message)
        return limit_hits()

    summary = assert_advice_works("number of models", run, lambda: run(AUTOPATCH_RECOMPILE_LIMIT=12))
    assert summary["advice"][0]["about"].startswith("Model0, Model1, Model2, Model3 and 5 more: forward")


@pytest.mark.parametrize("remedy", ["out of the key", "rounded"])
def test_a_kernel_is_tuned_for_each_length(remedy):
    def run(key):
        kernel = tuned(lambda width, seq_len, rounded, B: B, key=key)
        for length in range(70, 100):
            kernel.run(64, length, triton.next_power_of_2(length))
        return len(kernel.cache) - 1

    better = ["width"] if remedy == "out of the key" else ["width", "rounded"]
    assert_advice_works("29 times for a new seq_len", lambda: run(["width", "seq_len"]), lambda: run(better))


@per_context
@pytest.mark.parametrize("remedy", ["main thread", "share"])
def test_a_loaders_setting_never_reached_the_request_threads(remedy):
    def run(load=on_thread, **variables):
        restart(**variables)
        load(setattr, config, "capture_scalar_outputs", True)
        backend = Backend(lambda: config.capture_scalar_outputs)
        on_thread(torch.compile(nn.ReLU(), backend=backend), torch.ones(1))
        return backend.seen.count(False)

    def after():
        return run(AUTOPATCH_SHARE="all") if remedy == "share" else run(lambda function, *args: function(*args))

    assert_advice_works("Assign it on the main thread", run, after)
    assert answer_for(after)[1]["advice"] == []


@pytest.mark.parametrize("late", [False, True])
def test_no_variable_is_advised_that_is_set_like_that_already(late, tmp_path, monkeypatch):
    def run():
        restart(
            AUTOPATCH_RECORD=tmp_path / "p", AUTOPATCH_PINS=tmp_path / "p", AUTOPATCH_RECOMPILE_LIMIT="" if late else 64
        )
        monkeypatch.setenv("AUTOPATCH_RECOMPILE_LIMIT", "64")
        config.recompile_limit = 8
        tuned().run(None, 1), rows(*range(2, 12))(torch.compile(nn.ReLU(), backend="eager", dynamic=False))

    _, summary, text = answer_for(run)
    assert len(summary["limit_hits"]) == 1
    assert summary["variables"].keys() == {"AUTOPATCH_CONFIG"}
    assert ("too late" in text) == late


def test_one_thread_that_trains_and_validates_gets_no_advice_about_requests():
    def fit():
        model = torch.compile(nn.Linear(4, 4), backend="eager")
        for is_training in (True, False, True):
            with torch.set_grad_enabled(is_training):
                rows(2)(model)

    _, summary, text = answer_for(fit)
    assert "grad_mode" in text
    assert summary["advice"] == []


def test_a_warm_up_that_did_its_job_gets_no_advice():
    def serve():
        model, kernel = torch.compile(nn.Linear(4, 4), backend="eager", dynamic=False), tuned()
        for _ in ("warm-up", "requests"):
            rows(1, 2, 3)(model), [kernel.run(None, n) for n in range(5)]
            autopatch.mark_ready()

    _, summary, text = answer_for(serve)
    assert "Longest steps of the warm-up" in text
    assert "Longest stalls" not in text
    assert summary["advice"] == []
    assert summary["variables"] == {}


def fill(out, n, B: tl.constexpr):
    tl.store(out + tl.arange(0, 16), B, mask=tl.arange(0, 16) < n)


def fill_with_a_number(out, n, B):
    tl.store(out + tl.arange(0, 16), B, mask=tl.arange(0, 16) < n)


OUT = torch.zeros(32)
BLOCKS = [(OUT, 3, block) for block in (17, 18, 19, 32)]


@pytest.mark.slow
@pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 has no method that only a miss calls")
@pytest.mark.parametrize(
    ("words", "launches", "better", "options"),
    [
        ('do_not_specialize=["n"]', [(OUT, n, 4) for n in (3, 1, 16)], fill, {"do_not_specialize": ["n"]}),
        ('alignment=["out"]', [(OUT, 3, 4), (OUT[1:], 3, 4)], fill, {"do_not_specialize_on_alignment": ["out"]}),
        ("Make B an ordinary argument", BLOCKS, fill_with_a_number, {"do_not_specialize": ["B"]}),
    ],
    ids=["an integer", "an alignment", "a constexpr"],
)
def test_a_plain_kernel_compiles_again(words, launches, better, options):
    def run(function, **options):
        loads, kernel = fake_gpu(), triton.jit(function, **options)
        for arguments in launches:
            kernel[(1,)](*arguments)
        return loads.count(("load", 77)) - 1

    assert_advice_works(words, lambda: run(fill), lambda: run(better, **options))


@pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 has no method that only a miss calls")
@pytest.mark.parametrize(
    ("words", "launches"),
    [("warm up with each value", BLOCKS), ("lacks this launch: the dtype of out", [(OUT, 3, 4), (OUT.half(), 3, 4)])],
    ids=["a constexpr", "a dtype"],
)
def test_a_plain_kernel_needs_a_fuller_warm_up(words, launches):
    def run(warm_up):
        fake_gpu()
        kernel = triton.jit(fill)
        for arguments in (*warm_up, None, *launches):
            autopatch.mark_ready() if arguments is None else kernel[(1,)](*arguments)
        return autopatch.report()["stalls"]

    assert_advice_works(words, lambda: run(launches[:1]), lambda: run(launches))


def test_the_variables_for_tunings_end_them_in_the_run_after_next(tmp_path):
    def run(**variables):
        os.chdir(tmp_path)
        restart(**variables)
        kernel = tuned()
        autopatch.mark_ready()
        return kernel.run(None, 1), len(kernel.timed)

    first, summary, _ = answer_for(run)
    assert first == (32, 3)
    assert [answer_for(lambda: run(**summary["variables"]))[0] for _ in range(2)] == [(32, 3), (32, 0)]
