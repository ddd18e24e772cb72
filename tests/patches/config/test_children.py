"""Settings reach spawned processes. A child imports torch anew, so each test asks one child many things."""

import json
import multiprocessing
import os
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import messages, on_thread, run
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch_support import per_context

import autopatch

pytestmark = pytest.mark.slow
SPAWN, LIMIT = multiprocessing.get_context("spawn"), "dynamo.recompile_limit"


def seen(*names):
    return {name: tuple(autopatch.explain(name)[1:]) for name in names}


def in_child(function, *args):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def limit(_=None):
    return dynamo.recompile_limit


def by_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(limit)


def by_data_loader():
    return next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=limit, multiprocessing_context=SPAWN)))


def by_joblib():
    joblib = pytest.importorskip("joblib")
    return joblib.Parallel(2)([joblib.delayed(limit)()])[0]


@pytest.mark.parametrize(
    "start", [lambda: by_pool("forkserver"), by_data_loader, by_joblib], ids=["forkserver", "DataLoader", "loky"]
)
def test_each_kind_of_worker_gets_the_assignment(start):
    dynamo.recompile_limit = 84
    assert start() == 84


def test_only_assigned_scalars_travel_and_explain_says_so(caplog):
    dynamo.cache_size_limit, line = 84, sys._getframe().f_lineno
    inductor.triton.cudagraphs, inductor.max_autotune_gemm_backends = True, "ATEN"
    inductor.post_grad_custom_post_pass = lambda graph: None
    inductor.reorder_for_compute_comm_overlap_passes.append("sink_waits")
    inductor.compile_threads, inductor.worker_start_method = 77, "fork"
    travel = {LIMIT: 84, "inductor.triton.cudagraphs": True, "inductor.max_autotune_gemm_backends": "ATEN"}
    stay = "inductor.post_grad_custom_post_pass", "inductor.reorder_for_compute_comm_overlap_passes", "dynamo.verbose"
    own = "inductor.compile_threads", "inductor.worker_start_method"
    with dynamo.patch(verbose=True, recompile_limit=3):
        found = in_child(seen, *travel, *stay, *own)
    assert {name: found[name][:2] for name in travel} == {name: (value, "parent") for name, value in travel.items()}
    assert found[LIMIT][2].startswith(f"{__file__}:{line} on thread MainThread in process {os.getpid()}; ")
    assert [(found[name][1], "stayed behind" in found[name][2]) for name in stay] == [("default", True)] * 3
    assert [found[name][1] for name in own] == ["default"] * 2
    assert messages(caplog) == []


@per_context
def test_a_child_gets_its_starters_values_and_not_another_threads():
    def start():
        dynamo.recompile_limit = 40
        on_thread(setattr, dynamo, "verbose", True)
        return in_child(seen, LIMIT, "dynamo.verbose")

    dynamo.recompile_limit = 84
    assert [value for value, _, _ in on_thread(start).values()] == [40, False]


def assign_and_start_another():
    dynamo.verbose = True
    return in_child(seen, LIMIT, "dynamo.verbose"), on_thread(limit)


@pytest.mark.matrix
def test_values_go_on_to_threads_and_grandchildren():
    dynamo.recompile_limit = 84
    found, on_a_thread = in_child(assign_and_start_another)
    assert [value for value, _, _ in found.values()] == [84, True]
    assert on_a_thread == 84


def test_a_reused_worker_keeps_its_first_values():
    with ProcessPoolExecutor(1, SPAWN) as pool:
        for dynamo.recompile_limit in (84, 20):
            assert pool.submit(limit).result() == 84


def script(tmp_path, text, **variables):
    (path := tmp_path / "script.py").write_text(textwrap.dedent(text))
    child = run(sys.executable, path, **variables)
    assert "autopatch:" not in child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.matrix)])
def test_the_childs_top_level_sees_them_and_wins(tmp_path, method):
    text = f"""
        import json, multiprocessing, torch._dynamo.config as config
        config.recompile_limit, at_top = 8, config.verbose

        def child():
            print(json.dumps([config.recompile_limit, at_top, config.accumulated_recompile_limit]))

        if __name__ == "__main__":
            config.recompile_limit, config.verbose, config.accumulated_recompile_limit = 84, True, 500
            multiprocessing.set_forkserver_preload(["torch._dynamo"])
            multiprocessing.get_context({method!r}).Process(target=child).start()
    """
    assert script(tmp_path, text) == [8, True, 500]


def test_a_variable_wins_only_if_it_was_set_for_the_child(tmp_path):
    text = """
        import json, multiprocessing, os, torch._inductor.config as config

        def child():
            keys = "max_autotune", "max_autotune_gemm_backends", "coordinate_descent_tuning"
            print(json.dumps([getattr(config, key) for key in keys]))

        if __name__ == "__main__":
            config.max_autotune, config.max_autotune_gemm_backends = True, "ATEN"
            config.coordinate_descent_tuning = False
            os.environ.update(TORCHINDUCTOR_MAX_AUTOTUNE="0", TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CPP")
            multiprocessing.get_context("spawn").Process(target=child).start()
    """
    assert script(tmp_path, text, TORCHINDUCTOR_COORDINATE_DESCENT_TUNING=1) == [False, "CPP", False]


@pytest.mark.harmless
def test_a_child_with_no_torch_loads_nothing_of_ours():
    dynamo.recompile_limit = 84
    loaded = in_child(eval, "list(__import__('sys').modules)")
    assert [name for name in loaded if name.startswith(("autopatch", "torch"))] == []


@pytest.mark.harmless
def test_what_is_sent_opens_without_autopatch_and_plain_subprocesses_get_nothing():
    dynamo.recompile_limit = 84
    sent = bytes(
        multiprocessing.reduction.ForkingPickler.dumps(
            multiprocessing.spawn.get_preparation_data("c") | {"authkey": b""}
        )
    )
    assert (
        run(sys.executable, "-I", "-S", "-c", f"import pickle; print(pickle.loads({sent!r})['name'])").stdout == "c\n"
    )
    assert run(sys.executable, "-c", "import torch._dynamo.config as c; print(c.recompile_limit)").stdout == "8\n"


@pytest.mark.harmless
def test_torchs_compile_workers_are_left_alone():
    dynamo.recompile_limit = 84
    torchs = {"__name__": "torch._inductor.async_compile", "in_child": in_child, "limit": limit}
    assert eval("in_child(limit)", torchs) == 8
