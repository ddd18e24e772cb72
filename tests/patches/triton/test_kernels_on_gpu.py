"""What only a GPU can show. The allocator test needs compute capability 9.0."""

import gc
import hashlib
import logging.handlers
from importlib.util import find_spec

import pytest
import sample_kernels
import torch
import triton
from support import LONGEST_PROCESS, on_thread, our_calls, output_of, release, start, together

import autopatch

pytestmark = pytest.mark.gpu


def autotuned(kernel, blocks, **options):
    return triton.autotune([triton.Config({"B": block}) for block in blocks], key=["n"], **options)(kernel)


def total(count):
    return sum(kernel[count] for kernel in autopatch.report()["kernels"])


@pytest.mark.parametrize("restore", [True, False])
def test_ten_thousand_launches_from_eight_threads_on_a_cold_kernel(restore):
    def client(index):
        for step in range(1250):
            n = 1024 * (1 + (index + step) % 8)
            x = torch.full((n,), float(index), device="cuda")
            if restore:
                bump[lambda meta, n=n: (n // meta["B"],)](x, n, STEP=1)
                assert (x == index + 1).all()
            else:
                sum_rows[(1,)](x, out := torch.empty(1, device="cuda"), n)
                assert out == index * n

    bump = autotuned(sample_kernels.bump, (128, 256, 512), restore_value=["x"])
    sum_rows = autotuned(sample_kernels.sum_rows, (128, 256, 512))
    together(8, client, LONGEST_PROCESS)
    assert total("tuned") == 8


def test_a_new_key_in_the_callers_capture_names_the_kernel_and_spoils_nothing():
    kernel, out = autotuned(sample_kernels.write_block_size, (16, 32)), torch.zeros(1, device="cuda")
    kernel[(1,)](out, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(autopatch.AutopatchError, match="write_block_size has not been tuned"):
            kernel[(1,)](out, 3)
        kernel[(1,)](out, 2)
    out.zero_(), graph.replay()
    assert out.item() in (16, 32)


@pytest.mark.parametrize("free_megabytes", [150, 30])
def test_a_new_key_is_tuned_with_little_memory_free(free_megabytes):
    kernel, x = autotuned(sample_kernels.bump, (128, 256), restore_value=["x"]), torch.zeros(2048, device="cuda")
    kernel[lambda meta: (1024 // meta["B"],)](x, 1024, STEP=0)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + free_megabytes * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    logging.getLogger("autopatch").addHandler(said := logging.handlers.BufferingHandler(9))
    kernel[lambda meta: (2048 // meta["B"],)](x, 2048, STEP=1)
    assert x.unique().tolist() == [1]
    assert len(said.buffer) == (free_megabytes < 256)


@pytest.mark.harmless
@pytest.mark.gpu(AUTOPATCH_UNPINNED="first")
@pytest.mark.skipif(release("torch") < (2, 13), reason="inductor itself leaves its losers to the collector")
def test_the_losers_of_a_choice_are_not_unloaded_inside_a_later_capture():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def run_with_the_collector_off(*args, **kwargs):
        CachingAutotuner.run = run
        gc.collect(), gc.disable()
        return run(*args, **kwargs)

    run, CachingAutotuner.run = CachingAutotuner.run, run_with_the_collector_off
    function, x = (
        torch.compile(lambda x: x.sum(0), options={"max_autotune_pointwise": True}),
        torch.ones(128, 2**16).cuda(),
    )
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gc.collect()
        total = function(x)
    graph.replay()
    assert total[0] == 128


def run_a_graph():
    print(torch.compile(lambda x: (x * 2).sum(1).sum())(torch.ones(512, 4096, device="cuda")).item())


@pytest.mark.parametrize("pattern", ["*.cubin", "*.py", "*.json", "*.best_config", "*.so"])
def test_a_compiled_model_restarts_on_a_damaged_cache(pattern, tmp_path):
    folders = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TRITON_CACHE_DIR": None, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    healthy = output_of(start(run_a_graph, **folders))
    for path in tmp_path.rglob(pattern):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert output_of(start(run_a_graph, **folders)) == healthy


def test_the_allocator_serves_workers_and_the_backward_thread():
    def double(tile):
        sample_kernels.double_tile[(1,)](tile := tile.contiguous().clone())
        return tile

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    x = torch.ones(16, 16, device="cuda", requires_grad=True)
    x.register_hook(double)
    x.sum().backward()
    assert (x.grad == 2).all()
    assert (on_thread(double, x.detach()) == 2).all()


def print_digest(favourite):
    def biased(call, quantiles):
        call()
        timings.append(None)
        return [float(len(timings) != favourite + 1)] * 3

    timings = []
    rows = torch.randn(256, 4096, generator=torch.Generator().manual_seed(0)).cuda()
    sums = torch.empty(256, device="cuda")
    autotuned(sample_kernels.sum_rows, (128, 256, 1024, 4096), do_bench=biased)[(256,)](rows, sums, 4096)
    print(hashlib.sha256(sums.cpu().numpy()).hexdigest())


@pytest.mark.parametrize("way", ["pins", "first", "spmd", pytest.param("stock", marks=pytest.mark.harmless)])
def test_processes_whose_timings_differ_give_one_answer(way, tmp_path):
    variables = {
        "pins": {"AUTOPATCH_PINS": tmp_path / "pins.toml"},
        "first": {"AUTOPATCH_UNPINNED": "first"},
        "spmd": {"AUTOPATCH_STORE": f"file://{tmp_path}/store"},
        "stock": {},
    }[way]
    if way == "pins":
        output_of(start(print_digest, {"favourite": 2}, AUTOPATCH_RECORD=tmp_path / "pins.toml"))
    children = [start(print_digest, {"favourite": favourite}, **variables) for favourite in range(4)]
    assert (len(set(map(output_of, children))) == 1) == (way != "stock")


def test_a_pin_holds_under_inductor():
    def function(x):
        kernel[(1,)](out := torch.empty_like(x), 1)
        return out + x

    kernel = autotuned(sample_kernels.write_block_size, (16, 32, 64))
    for block in (64, 16):
        autopatch.pin(kernel, B=block)
        torch._dynamo.reset()
        assert torch.compile(function, fullgraph=True)(torch.zeros(1, device="cuda")) == block


def test_threads_that_reach_an_inductor_kernel_together_tune_it_once():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def counted(self, *args, **kwargs):
        tunings.append(self)
        return tune(self, *args, **kwargs)

    tunings, tune, CachingAutotuner.benchmark_all_configs = [], CachingAutotuner.benchmark_all_configs, counted
    function = torch.compile(lambda x: (x.sin() * 2).sum(1), options={"max_autotune_pointwise": True})
    x = torch.randn(2048, 4096, device="cuda")
    for result in together(8, lambda _: function(x), LONGEST_PROCESS):
        torch.testing.assert_close(result, (x.sin() * 2).sum(1), atol=1e-2, rtol=1e-3)
    assert len(tunings) == len(set(tunings)) > 0


@pytest.mark.harmless
def test_our_calls_do_not_grow_with_a_graphs_kernels():
    def calls(layers):
        def model(x):
            for _ in range(layers):
                x = (x @ x).softmax(1)
            return x

        torch._dynamo.reset()
        (function := torch.compile(model))(x := torch.ones(64, 64, device="cuda"))
        return our_calls(lambda: function(x))

    assert calls(1) == calls(8)


def delta_rule_from_eight_threads():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    def inputs():
        q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, 128, 2, 64, device="cuda"), dim=-1).bfloat16()
        g, beta = torch.rand(2, 1, 128, 2, device="cuda")
        return {"q": q, "k": k, "v": v, "g": -g, "beta": beta.bfloat16()}

    batches = [inputs() for _ in range(8)]
    results = together(8, lambda index: chunk_gated_delta_rule(**batches[index])[0], LONGEST_PROCESS)
    for batch, result in zip(batches, results, strict=True):
        torch.testing.assert_close(result.float(), naive_recurrent_gated_delta_rule(**batch)[0], atol=2e-3, rtol=2e-2)
    run = triton.runtime.Autotuner.run
    assert run.__code__.co_filename.endswith("triton/autotune_fast_path.py"), "fla added a lock of its own"
    print(total("tuned"), total("pinned"))


@pytest.mark.skipif(not find_spec("fla"), reason="needs fla-core")
def test_fla_from_eight_threads_recorded_and_replayed(tmp_path):
    both = {"AUTOPATCH_RECORD": tmp_path / "pins", "AUTOPATCH_PINS": tmp_path / "pins", "FLA_CACHE_RESULTS": 0}
    recorded, replayed = (output_of(start(delta_rule_from_eight_threads, **both)).split()[-2:] for _ in range(2))
    assert int(recorded[0]) > 0
    assert replayed == ["0", recorded[0]]


@pytest.mark.skipif(not find_spec("fla"), reason="needs fla-core")
def test_flas_wrapper_of_the_default_benchmarker_is_timed_quickly():
    from fla.utils import autotune_cache_kwargs

    launches, options = [], {**autotune_cache_kwargs, "cache_results": False}
    kernel = autotuned(
        sample_kernels.write_block_size, (16, 32), pre_hook=lambda *_, **__: launches.append(1), **options
    )
    kernel[(1,)](torch.zeros(1, device="cuda"), 2)
    assert 12 < len(launches) < 250


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
def test_ligers_kernels_from_four_threads():
    from liger_kernel.ops import mlp
    from liger_kernel.ops.experimental import mm_int8int2

    def client(_):
        weights = torch.randint(0, 255, (256, 512), dtype=torch.uint8, device="cuda")
        a = torch.randint(-8, 8, (64, 1024), dtype=torch.int8, device="cuda")
        expected = a.float() @ mm_int8int2.unpack_weights(weights).float()
        assert torch.equal(mm_int8int2.matmul(a, weights).float(), expected)
        x, (gate, up) = (
            torch.randn(1, 128, 256, device="cuda").half() / 8,
            torch.randn(2, 256, 256, device="cuda").half(),
        )
        both, config = mlp.gemm_swiglu(x, gate, up, 1.0)  # its configs' hooks shape tensor descriptors
        expected = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
        torch.testing.assert_close(both[..., :256], expected, atol=0.05, rtol=0.02)
        assert config in mlp._swiglu_kernel_forward.configs

    mlp._swiglu_kernel_forward.configs = mlp._swiglu_kernel_forward.configs[::11]
    together(4, client, LONGEST_PROCESS)
    assert total("tuned") == 2
