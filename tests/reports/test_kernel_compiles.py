"""Each compile of a plain `@triton.jit` kernel is an event that names its cause."""

import pytest
import sample_kernels
import torch
import triton
from support import NOTHING_REPORTED, our_calls, restart
from torch_support import TRITON, Timer, fake_gpu

import autopatch

pytestmark = pytest.mark.skipif(TRITON < (3, 5), reason="Triton 3.4 has no method that only a miss calls")
OUT = torch.zeros(32)


def new_kernel():
    fake_gpu()
    return triton.jit(sample_kernels.write_block_size.fn)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"B": 32}, "constexpr B changed from 16 to 32"),
        ({"n": 1}, "n is now 1"),
        ({"n": 48}, "n is now a multiple of 16"),
        ({"n": 2**40 + 1}, "the dtype of n changed from i32 to i64"),
        ({"out": OUT[1:]}, "out is no longer aligned to 16 bytes"),
        ({"out": OUT.half()}, "the dtype of out changed from *fp32 to *fp16"),
        ({"num_warps": 8}, "option num_warps changed from 4 to 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_names_the_argument_and_what_changed(change, cause):
    kernel, first = new_kernel(), {"out": OUT, "n": 3, "B": 16}
    with autopatch.watch() as events:
        for arguments in (first, first | change, first, first | change):
            kernel[(1,)](**arguments)
    assert [event["cause"] for event in events] == ["first call", cause]
    assert {(event["kind"], event["name"]) for event in events} == {
        ("kernel compile", "sample_kernels.write_block_size")
    }


def test_the_outcome_says_whether_it_came_from_the_disk_cache(tmp_path):
    restart(TRITON_CACHE_DIR=tmp_path)
    with autopatch.watch() as events:
        for _ in range(2):
            new_kernel()[(1,)](OUT, 3, 16)
    assert [event["outcome"] for event in events] == ["compiled", "from the disk cache"]


def test_a_tunings_compiles_stay_inside_its_event():
    kernel = triton.autotune([triton.Config({"B": block}) for block in (16, 32)], ["n"], do_bench=Timer())(new_kernel())
    with autopatch.watch() as events:
        kernel[(1,)](OUT, 3)
    assert [event["kind"] for event in events] == ["tuning"]


@pytest.mark.on_stock(NOTHING_REPORTED)
def test_a_compile_that_fails_is_named():
    with pytest.raises(triton.CompilationError):
        new_kernel()[(1,)](OUT, 3, "no number")
    (row,) = autopatch.report()["not_compiled"]
    assert row["function"] == "sample_kernels.write_block_size"
    assert row["outcome"] == "failed"


@pytest.mark.harmless
def test_the_users_hooks_run_and_a_warm_launch_pays_nothing():
    kernel, seen = new_kernel(), []
    triton.knobs.runtime.jit_cache_hook = lambda **details: seen.append("before")
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: seen.append("after")
    kernel[(1,)](OUT, 3, 16)
    assert seen == ["before", "after"]
    with_events = our_calls(lambda: kernel[(1,)](OUT, 3, 16))
    restart(AUTOPATCH_DISABLE="jit-report")
    assert our_calls(lambda: kernel[(1,)](OUT, 3, 16)) == with_events
