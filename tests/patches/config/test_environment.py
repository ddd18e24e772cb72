"""Limits and settings from the environment."""

import multiprocessing

import pytest
import torch
from support import NOTHING_REPORTED, messages, on_thread, python, restart
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torch_support import Backend, new_function, tuned

import autopatch


def limits():
    return dynamo.recompile_limit, dynamo.accumulated_recompile_limit, inductor.triton.cudagraphs


@pytest.mark.fresh(AUTOPATCH_RECOMPILE_LIMIT=" 300 ", AUTOPATCH_CONFIG="inductor.triton.cudagraphs=TRUE")
def test_variables_hold_on_threads_and_in_spawned_children():
    with multiprocessing.get_context("spawn").Pool(1) as children:
        assert limits() == on_thread(limits) == children.apply(limits) == (300, 300, True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"AUTOPATCH_RECOMPILE_LIMIT": 20}, (20, 256)),
        ({"AUTOPATCH_RECOMPILE_LIMIT": 300, "AUTOPATCH_ACCUMULATED_RECOMPILE_LIMIT": 100}, (300, 100)),
        ({"AUTOPATCH_RECOMPILE_LIMIT": 300, "AUTOPATCH_CONFIG": "dynamo.accumulated_recompile_limit=99"}, (300, 99)),
        ({"AUTOPATCH_RECOMPILE_LIMIT": 20, "AUTOPATCH_CONFIG": "dynamo.recompile_limit=30"}, (20, 256)),
        ({"AUTOPATCH_CONFIG": " torch._dynamo.config.cache_size_limit = 30 , "}, (30, 256)),
    ],
)
def test_precedence(variables, expected):
    restart(**variables)
    assert on_thread(limits)[:2] == expected


def test_config_values_take_their_keys_types():
    restart(
        AUTOPATCH_CONFIG="dynamo.verbose=on,functorch.activation_memory_budget=0.5,inductor.cpp.threads=3,"
        "inductor.max_autotune_gemm_backends='ATEN,CPP',compiler.cache_key_tag=__import__('os'),inductor.cpp.simdlen=none"
    )
    assert dynamo.verbose
    assert torch._functorch.config.activation_memory_budget == 0.5
    assert inductor.cpp.threads == 3
    assert inductor.max_autotune_gemm_backends == "ATEN,CPP"
    assert inductor.cpp.simdlen is None
    assert torch.compiler.config.cache_key_tag == "__import__('os')"


def test_the_limit_counts_graphs_and_the_hard_failure_is_torchs_own():
    restart(AUTOPATCH_RECOMPILE_LIMIT=2, AUTOPATCH_FAIL_ON_RECOMPILE_LIMIT_HIT="yes")
    backend = Backend()
    function = torch.compile(new_function(), backend=backend, dynamic=False)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        on_thread(lambda: [function(torch.ones(size)) for size in (2, 3, 4)])
    assert len(backend.graphs) == 2


def test_the_hard_failure_with_suppress_errors_is_explained():
    restart(AUTOPATCH_FAIL_ON_RECOMPILE_LIMIT_HIT=1)
    dynamo.suppress_errors = True
    with pytest.raises(autopatch.AutopatchError, match="suppress_errors"):
        torch.compile(new_function(), backend="eager")


def test_code_overrides_the_environment_and_one_message_says_where():
    code = """
        import torch._dynamo.config as config
        config.recompile_limit = 9
        config.recompile_limit = 10
        print(config.recompile_limit)
    """
    child = python(code, AUTOPATCH_RECOMPILE_LIMIT=20)
    assert child.stdout == "10\n"
    assert child.stderr.count("autopatch:") == 1
    assert "<string>:3 on thread MainThread sets dynamo.recompile_limit to 9" in child.stderr
    assert "20 from AUTOPATCH_RECOMPILE_LIMIT" in child.stderr


def test_an_unknown_key_is_logged_at_import_and_raised_at_compile():
    code = "import torch._dynamo; print('imported'); torch.compile(abs)"
    child = python(code, check=False, AUTOPATCH_CONFIG="dynamo.recompile_limt=9")
    assert child.stdout == "imported\n"
    assert child.returncode == 1
    assert child.stderr.count("Did you mean dynamo.recompile_limit?") == 2
    assert "AutopatchError: AUTOPATCH_CONFIG names dynamo.recompile_limt" in child.stderr


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("dynamo.recompile_limit=many", "expected a whole number"),
        ("dynamo.recompile_limit=-1", "0 or more"),
        ("dynamo.verbose=maybe", "true or false"),
        ("dynamo.reorderable_logging_functions=print", "only scalar settings"),
        ("inductor.triton.cudagraph=1", "Did you mean inductor.triton.cudagraphs"),
    ],
)
@pytest.mark.on_stock(NOTHING_REPORTED)
def test_a_bad_item_is_raised_at_compile_and_at_tuning(config, complaint, caplog):
    restart(AUTOPATCH_CONFIG=config)
    assert complaint in messages(caplog)[0]
    with pytest.raises(autopatch.AutopatchError, match=complaint):
        torch.compile(new_function(), backend="eager")
    with pytest.raises(autopatch.AutopatchError, match=complaint):
        tuned().run(None, 1)
