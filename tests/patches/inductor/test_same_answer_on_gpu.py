"""Six processes, one result, under torch.compile. Every timing is replaced by a random number. It wants 16 cores."""

import json
import re
import shutil

import pytest
import sample_kernels
import torch
import triton
from support import call, output_of, release, start
from training_steps import print_digests

DISTURBED = {"TORCHINDUCTOR_DISTORT_BENCHMARKING_RESULT": "random", "TORCHINDUCTOR_COMPILE_THREADS": 2}


def begin(folder, name, numbers, **variables):
    """Odd processes begin with the cache that a stock process left, and even ones with none, or with their own."""
    children = []
    for number in numbers:
        cache, stocks = folder / f"{name}{number}", folder / f"stock{number}"
        if number % 2 and stocks.exists() and not cache.exists():
            shutil.copytree(stocks, cache)
        # Triton's cache has binaries and no choice. Sharing it saves much time.
        binaries = None if (name, number) == ("replay", 0) else folder / "triton"
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": binaries}
        children.append(start(print_digests, **DISTURBED, **caches, **variables))
    return children


def finish(name, children):
    results = [json.loads(output_of(child).splitlines()[-1]) for child in children]
    print(name, *results, sep="\n  ", flush=True)
    return results


def answers(results):
    """How many different ones each step gave."""
    return [len({result["digests"][step] for result in results}) for step in results[0]["digests"]]


@pytest.mark.gpu
def test_six_processes_give_one_result_in_each_mode(tmp_path):
    replay = {"AUTOPATCH_PINS": tmp_path / "pins", "AUTOPATCH_UNPINNED": "error"}
    recorder = begin(tmp_path, "recorder", [0], AUTOPATCH_RECORD=tmp_path / "pins")
    first = begin(tmp_path, "first", (0, 2, 4), AUTOPATCH_UNPINNED="first")
    stock = finish("stock", begin(tmp_path, "stock", range(6), AUTOPATCH=0))
    (recorded,) = finish("recorder", recorder)
    ranks = begin(tmp_path, "rank", range(6), AUTOPATCH_STORE=f"file://{tmp_path}/store")
    first += begin(tmp_path, "first", (1, 3, 5), AUTOPATCH_UNPINNED="first")
    replays = finish("replay", begin(tmp_path, "replay", range(6), **replay))
    replays += finish("replay from its own caches", begin(tmp_path, "replay", range(6), **replay))
    assert answers(finish("first", first)) == [1] * 4
    assert answers(finish("spmd", ranks)) == [1] * 4
    assert replays == [recorded | {"timings": 0}] * 12
    assert min(answers(stock)) > 1


def block_size_in_a_graph():
    configs = [triton.Config({"B": 2**power}) for power in range(4, 12)]
    kernel = triton.autotune(configs, key=["n"])(sample_kernels.write_block_size)

    def function(x):
        kernel[(1,)](out := torch.empty_like(x), 1)
        return out + x

    print(int(torch.compile(function, fullgraph=True)(torch.zeros(1, device="cuda"))))


@pytest.mark.gpu
def test_a_users_kernel_in_a_graph_follows_each_mode(tmp_path):
    def run(**variables):
        return call(block_size_in_a_graph, check=False, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", **variables)

    recorded = run(AUTOPATCH_RECORD=(pins := tmp_path / "pins")).stdout.strip()
    other = 64 if recorded != "64" else 128
    pins.write_text(pins.read_text().replace(f"B = {recorded},", f"B = {other},"))
    assert int(run(AUTOPATCH_PINS=pins).stdout) == other
    assert int(run(AUTOPATCH_UNPINNED="first").stdout) == 16
    assert "no pin for write_block_size" in run(AUTOPATCH_UNPINNED="error").stderr
    assert run().stdout.strip() == recorded


def combo_kernels_configs():
    def function(a, b, c):
        return a.sum(0), b.square().sum(0), c.sin()

    options = {"combo_kernels": True, "combo_kernel_per_subkernel_blocks": True, "max_autotune_pointwise": True}
    options |= {"combo_kernel_compile_time_autotune": True}
    torch.manual_seed(0)
    inputs = [torch.randn(size, 2048, device="cuda") for size in (300, 400, 500)]
    results, (code, *_) = torch._inductor.utils.run_and_get_code(torch.compile(function, options=options), *inputs)
    counters = torch._dynamo.utils.counters["inductor"]
    assert counters["combo_subkernel_autotune"] + counters["combo_subkernel_autotune_cached"], counters
    print(sorted(re.findall(r"\w*BLOCK_\d\W[^,\n]*", code)), [result.double().sum().item() for result in results])


@pytest.mark.gpu
@pytest.mark.skipif(release("torch") < (2, 14), reason="combo kernels are tuned while compiling from torch 2.14")
def test_a_combo_kernel_is_replayed_as_it_was_recorded(tmp_path):
    def begin_with(name, **variables):
        return start(combo_kernels_configs, TORCHINDUCTOR_CACHE_DIR=tmp_path / name, **DISTURBED, **variables)

    stock = begin_with("stock's", AUTOPATCH=0)
    recorded = output_of(begin_with("recorder", AUTOPATCH_RECORD=tmp_path / "pins"))
    output_of(stock)
    replay = {"AUTOPATCH_PINS": tmp_path / "pins", "AUTOPATCH_UNPINNED": "error"}
    replays = [begin_with(cache, **replay) for cache in ("empty", "also empty", "stock's")]
    assert list(map(output_of, replays)) == [recorded] * 3
