"""Six processes, one result, under torch.compile. Every timing is replaced by a random number. It wants 16 cores."""

import json
import shutil
import time

import pytest
import sample_kernels
import torch
import triton
from support import call, output_of, start
from training_steps import print_digests

DISTURBED = {"TORCHINDUCTOR_DISTORT_BENCHMARKING_RESULT": "random", "TORCHINDUCTOR_COMPILE_THREADS": 4}


def last_line(output):
    return json.loads(output.splitlines()[-1])


def six(folder, name, **variables):
    """Half begin with empty caches. The others have what a stock process left, or their own from an earlier call."""
    children, began = [], time.monotonic()
    for number in range(6):
        cache, stocks = folder / f"{name}{number}", folder / f"stock{number}"
        if number % 2 and stocks.exists() and not cache.exists():
            shutil.copytree(stocks, cache)
        # Triton's cache has binaries and no choice. Sharing it saves most of the time.
        binaries = None if (name, number) == ("replay", 0) else folder / "triton"
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": binaries}
        children.append(start(print_digests, **DISTURBED, **caches, **variables))
    results = [last_line(output_of(child)) for child in children]
    answers = {step: {result["digests"][step] for result in results} for step in results[0]["digests"]}
    print(name, answers, [result["timings"] for result in results], f"{time.monotonic() - began:.0f} s", flush=True)
    return [len(digests) for digests in answers.values()], results


def prove(tmp_path):
    caches = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "recorder", "TRITON_CACHE_DIR": tmp_path / "triton"}
    recording = DISTURBED | caches | {"AUTOPATCH_RECORD": tmp_path / "pins", "TORCHINDUCTOR_COMPILE_THREADS": None}
    recorded = last_line(output_of(start(print_digests, **recording)))
    print("recorded", recorded, flush=True)
    assert min(six(tmp_path, "stock", AUTOPATCH=0)[0]) > 1
    for _ in ("cold", "warm"):
        replayed = six(tmp_path, "replay", AUTOPATCH_PINS=tmp_path / "pins", AUTOPATCH_UNPINNED="error")[1]
        assert replayed == [recorded | {"timings": 0}] * 6
    assert six(tmp_path, "first", AUTOPATCH_UNPINNED="first")[0] == [1] * 4
    assert six(tmp_path, "spmd", AUTOPATCH_STORE=f"file://{tmp_path}/store")[0] == [1] * 4


@pytest.mark.gpu
def test_six_processes_give_one_result_in_each_mode(tmp_path):
    prove(tmp_path)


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
