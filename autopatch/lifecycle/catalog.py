"""Every patch, declared once. docs/patches.md and the tests' lists are made from this; no patch's code is loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autopatch import pins
from autopatch.core import options, versions


class Step(NamedTuple):
    function: str  # "module:function" under `autopatch.patches`; with no function, `apply`
    modules: tuple[str, ...]  # it runs once all of these have, and gets the first


class Mode(NamedTuple):
    """Something that the user asks for."""

    text: str
    is_on: Callable[[], bool]

    def __str__(self) -> str:
        return f"with {self.text}"


class Patch(NamedTuple):
    name: str
    purpose: str
    changes: str  # upstream's names, for the reader
    steps: tuple[Step, ...]
    needed: versions.Span | Mode | None = None  # if not always. Elsewhere its code is not even loaded
    requires: str | None = None
    is_opt_in: bool = False  # it has to guess, so it needs AUTOPATCH_ENABLE

    def why_disabled(self, chosen: options.Options) -> str:
        """Empty if it is not."""
        if self.name in chosen.disable:
            return "named in AUTOPATCH_DISABLE"
        if self.is_opt_in and self.name not in chosen.enable:
            return "opt-in: name it in AUTOPATCH_ENABLE"
        return ""

    def why_not_needed(self) -> str:
        """Empty if it is needed. Ask once its targets are imported."""
        if isinstance(self.needed, Mode) and not self.needed.is_on():
            return f"only needed {self.needed}"
        if isinstance(self.needed, versions.Span) and not self.needed.holds():
            return f"only {self.needed} needs it"
        return ""


def on(function: str, *modules: str) -> tuple[Step, ...]:
    return (Step(function, modules),)


CONFIG = "torch.utils._config_module"
CONVERT_FRAME = "torch._dynamo.convert_frame"
HEURISTICS = "torch._inductor.runtime.triton_heuristics"
SYMBOLIC_TRACE = "torch.fx._symbolic_trace"
COMPILE_FX = "torch._inductor.compile_fx"
CODECACHE = "torch._inductor.codecache"
TREES = "torch._inductor.cudagraph_trees"
FRAMES = "CatchErrorsWrapper.__call__, ConvertFrameAssert.__call__"
HELPERS = "Thread.start, Thread._bootstrap_inner, ThreadPoolExecutor.submit"
CAPTURES = f"CUDAGraphTreeManager.__init__, run_eager, record_function, {HELPERS}"
TUNING_STEPS = (
    "CachingAutotuner.precompile, autotune_to_one_config, _combo_sequential_autotune, coordinate_descent_tuning, "
    f"_coordinate_descent_tuning, {HELPERS}"
)
LAUNCHES = "Autotuner.run, warmup, prune_configs, check_disk_cache, _bench, configs_timings, __getitem__"

PATCHES = (
    Patch(
        "own-frames",
        "dynamo never compiles autopatch's own code",
        "trace_rules.SKIP_DIRS",
        on("dynamo.own_frames", "torch._dynamo.trace_rules"),
    ),
    Patch(
        "deferred-errors",
        "errors found at import are raised later",
        f"torch._dynamo.optimize, {LAUNCHES}",
        on("dynamo.deferred_errors", "torch._dynamo") + on("triton.autotuner:wrap", "triton"),
    ),
    Patch(
        "settings-store",
        "main-thread settings reach every thread",
        "user_override, install_config_module, ConfigModule.patch, get_hash, _get_dict, _make_closure_patcher",
        on("config.config_modules", CONFIG),
        versions.SETTINGS_PER_CONTEXT,
    ),
    Patch(
        "settings-threads",
        "threads and pool tasks inherit settings",
        HELPERS,
        on("config.threads:apply_for_torch", CONFIG) + on("config.threads:apply_for_triton", "triton"),
    ),
    Patch(
        "settings-compile",
        "one compile sees one set of values",
        f"{FRAMES}, CatchErrorsWrapper.__init__, __deepcopy__, _compile_fx_inner",
        on("dynamo.frames:for_settings", CONVERT_FRAME, CONFIG, "torch._dynamo.config")
        + on("inductor.entry_points:for_settings", COMPILE_FX, CONFIG),
        versions.SETTINGS_PER_CONTEXT,
        requires="settings-store",
    ),
    Patch(
        "settings-env",
        "limits come from the environment",
        "env_value_default, install_config_module, ConfigModule.__setattr__",
        on("config.environment", CONFIG),
    ),
    Patch(
        "settings-children",
        "spawned processes inherit assignments",
        "env_value_default, install_config_module, spawn.get_preparation_data, prepare",
        on("config.children", CONFIG)
        + on("config.children:wrap_start", "multiprocessing.spawn", CONFIG)
        + on("config.children:wrap_start", "joblib.externals.loky.backend.spawn", "joblib", CONFIG)
        + on("config.children:wrap_start", "loky.backend.spawn", "loky", CONFIG),
        requires="settings-env",
    ),
    Patch(
        "keep-global-state",
        "a compile keeps others' dtype changes",
        f"{FRAMES}, torch._C._set_default_dtype, _set_default_tensor_type, _set_float32_matmul_precision, "
        f"_set_cublas_allow_tf32, _set_fp32_precision_setter, _set_deterministic_algorithms, {HELPERS}",
        on("dynamo.frames:for_global_state", CONVERT_FRAME),
    ),
    Patch(
        "keep-random-streams",
        "a compile does not rewind others' draws",
        "random.setstate, torch.set_rng_state, torch.cuda.set_rng_state, call_random_fn, initialize_lazy_module, "
        f"invoke_and_store_as_constant, pad_mm._should_pad, _should_pad_bench, {FRAMES}, {HELPERS}",
        on("dynamo.frames:for_random_streams", CONVERT_FRAME, "torch._dynamo")
        + on("dynamo.random_streams:wrap_inductors_draws", "torch._inductor.fx_passes.pad_mm"),
        is_opt_in=True,
    ),
    Patch(
        "compile-once",
        "threads that miss together compile once",
        f"{FRAMES}, compute_cache_size, get_guard_fail_reason, CheckFunctionManager.invalidate, _set_lru_cache",
        on("dynamo.frames:for_compile_once", CONVERT_FRAME, "torch._dynamo.guards"),
    ),
    Patch(
        "safe-reset",
        "reset() does not crash other threads' calls",
        f"reset_code, _TorchDynamoContext.__init__, {FRAMES}",
        on("dynamo.frames:for_resets", "torch._dynamo", CONVERT_FRAME, "torch._dynamo.guards"),
        requires="compile-once",
    ),
    Patch(
        "stance-blocks",
        "a worker's set_stance block is its own",
        "set_stance.__enter__, __exit__, _set_stance, _stance, _callback_from_stance, _get_error_on_graph_break, "
        f"_set_error_on_graph_break, _engine_run_backward, {HELPERS}",
        on("dynamo.stances", "torch._dynamo.decorators", "torch._dynamo.eval_frame")
        + on("dynamo.stances:apply_to_graph_breaks", "torch._dynamo.utils"),
    ),
    Patch(
        "limit-report",
        "compiles are reported, and a limit hit explained",
        f"exceeds_recompile_limit, SkipFrame.__init__, {FRAMES}, _compile_fx_inner",
        on("dynamo.frames:for_report", CONVERT_FRAME) + on("inductor.entry_points:for_report", COMPILE_FX),
    ),
    Patch(
        "fullgraph-count",
        "threads keep off each other's frame count",
        "set_fullgraph_compiled_frame_count",
        on("compat.fullgraph_count", "torch._dynamo.eval_frame"),
        versions.SHARED_FRAME_COUNT,
    ),
    Patch(
        "dynamic-option",
        "dynamic= holds for the calling thread alone",
        f"ConfigModule._make_closure_patcher, user_override, {HELPERS}",
        on("compat.dynamic_option", CONFIG, "torch._dynamo.eval_frame"),
        versions.SETTINGS_PER_PROCESS,
    ),
    Patch(
        "compile-metrics",
        "a first backward can overlap other compiles",
        f"_METRICS_CONTEXT, {HELPERS}",
        on("compat.compile_metrics", "torch._dynamo.utils"),
        versions.SHARED_COMPILE_METRICS,
    ),
    Patch(
        "tracing-flags",
        "is_compiling() and its kin are per thread",
        "is_compiling, is_exporting, is_fx_tracing, is_fx_symbolic_tracing, _compile_session_context, Tracer.trace, "
        + HELPERS,
        on("compat.tracing_flags:apply_to_compiler", "torch.compiler")
        + on("compat.tracing_flags:apply_to_fx", SYMBOLIC_TRACE),
        versions.SHARED_TRACING_FLAGS,
    ),
    Patch(
        "fx-turns",
        "an FX trace does not disturb other threads",
        f"Tracer.trace, _Patcher.patch_method, _MakefxTracer._trace_inner, _disable_current_modes, {FRAMES}, {HELPERS}",
        on("fx.tracer:for_lock", SYMBOLIC_TRACE)
        + on("fx.tracer:for_exports", "torch.fx.experimental.proxy_tensor")
        + on("dynamo.frames:for_tracing_lock", CONVERT_FRAME),
    ),
    Patch(
        "inductor-turns",
        "threads can call inductor directly",
        "compile_fx, _compile_fx_inner, _AutogradBackwardCompiler.get_or_compile",
        on("inductor.entry_points:for_lock", COMPILE_FX)
        + on("inductor.entry_points:for_backward", "torch._functorch._aot_autograd.runtime_wrappers"),
        requires="fx-turns",
    ),
    Patch(
        "fx-lazy-code",
        "threads can first call a graph together",
        f"_LazyGraphModule._real_recompile, {HELPERS}",
        on("fx.lazy_graphs", "torch.fx._lazy_graph_module"),
    ),
    Patch(
        "fake-device-guard",
        "a compile outlives an earlier one's thread",
        "_ensureCUDADeviceGuardSet",
        on("compat.fake_device_guard", "torch._subclasses.fake_tensor"),
        versions.DEVICE_GUARD_DIES_WITH_THREAD,
    ),
    Patch(
        "cudagraph-threads",
        "reduce-overhead works on any thread",
        f"cudagraph_trees.get_obj, {CAPTURES}",
        on("compat.cudagraph_threads", TREES),
        versions.CUDA_GRAPHS_ON_ONE_THREAD,
    ),
    Patch(
        "cudagraph-sharing",
        "each caller of a CUDA graph gets its answer",
        "cudagraphify_impl, reset_cudagraph_trees, GenerationTracker.generation, clear, get_curr_generation, "
        + CAPTURES,
        on("cudagraphs.sharing", TREES),
    ),
    Patch(
        "capture-turns",
        "a capture and a tuning do not overlap",
        f"torch.cuda.graph.__enter__, __exit__, CachingAutotuner.bench, {CAPTURES}",
        on("cudagraphs.captures", "torch.cuda.graphs")
        + on("cudagraphs.cold_steps:wrap", TREES)
        + on("inductor.autotuner:for_captures", HEURISTICS),
    ),
    Patch(
        "inductor-autotune-lock",
        "inductor's autotuner is safe from threads",
        TUNING_STEPS,
        on("inductor.autotuner", HEURISTICS),
    ),
    Patch(
        "late-compile",
        "threads can compile after main has returned",
        "async_compile.ThreadPoolExecutor, select_algorithm.ThreadPoolExecutor, AsyncCompile.use_process_pool",
        on("inductor.late_compile:import_pools_in_time", "torch")
        + on("inductor.late_compile:apply_to_async_compile", "torch._inductor.async_compile")
        + on("inductor.late_compile:apply_to_select_algorithm", "torch._inductor.select_algorithm"),
    ),
    Patch(
        "autotune-choice",
        "pins, recording and agreement between ranks",
        LAUNCHES,
        on("triton.autotuner:for_choice", "triton"),
    ),
    Patch(
        "autotune-lock",
        "Triton's autotuner is safe from threads",
        f"{LAUNCHES}, nargs, restore_copies, best_config, bench_time, serialized, triton.testing.do_bench, {HELPERS}",
        on("triton.autotuner:for_lock", "triton"),
    ),
    Patch(
        "autotune-fast-path",
        "a warm launch does less work than stock",
        LAUNCHES,
        on("triton.autotuner:for_fast_path", "triton"),
        requires="autotune-lock",
    ),
    Patch(
        "parallel-compile",
        "a cold kernel's configs compile in parallel",
        f"{LAUNCHES}, JITFunction.compile",
        on("triton.autotuner:for_parallel_compile", "triton"),
    ),
    Patch(
        "quick-timing",
        "a grid is timed in a tenth of the time",
        f"{LAUNCHES}, triton.testing.do_bench",
        on("triton.autotuner:for_quick_timing", "triton"),
    ),
    Patch(
        "inductor-pins",
        "pins with no key hold under torch.compile",
        "TritonHOPifier.call_triton_kernel, FxGraphHashDetails.__init__",
        on("inductor.user_kernels", "torch._higher_order_ops.triton_kernel_wrap")
        + on("inductor.graph_keys", CODECACHE),
    ),
    Patch(
        "inductor-choice",
        "pins, recording and agreement in inductor",
        f"{TUNING_STEPS}, check_autotune_cache, PersistentCache.lookup, TritonScheduling.benchmark_codegened_module, "
        "Scheduler.speedup_by_fusion, get_cached_should_pad, is_padded_faster, MultiKernelCall.load_cache, "
        "benchmark_sub_kernels, FxGraphHashDetails.__init__, CompiledFxGraph.__init__, "
        "GuardedCache.iterate_over_candidates, may_ban_benchmarking",
        on("inductor.autotuner:for_choice", HEURISTICS)
        + on("inductor.timings:for_templates", CODECACHE)
        + on("inductor.timings:for_fusions", "torch._inductor.codegen.triton")
        + on("inductor.timings:for_fusion_order", "torch._inductor.scheduler")
        + on("inductor.timings:for_padding", "torch._inductor.fx_passes.pad_mm")
        + on("inductor.timings:for_multi_kernels", "torch._inductor.codegen.multi_kernel")
        + on("inductor.cached_graphs:check_cached", CODECACHE, "torch._inductor.output_code")
        + on("inductor.uncovered:warn_of_timings", "torch._inductor.runtime.benchmarking"),
        Mode("inductor pins, AUTOPATCH_RECORD, AUTOPATCH_UNPINNED or spmd", pins.reach_inductor),
    ),
    Patch(
        "triton-allocator",
        "set_allocator reaches other threads",
        "set_allocator, NullAllocator.__call__, triton_heuristics.triton",
        on("triton.allocator", "triton") + on("triton.allocator:apply_to_inductor", HEURISTICS, "triton"),
        versions.ALLOCATOR_PER_CONTEXT,
    ),
    Patch(
        "triton-kernel-load",
        "no thread sees a half-loaded kernel",
        f"CompiledKernel._init_handles, {HELPERS}",
        on("triton.kernel_load", "triton"),
    ),
    Patch(
        "triton-cache-io",
        "a damaged entry in Triton's cache is a miss",
        f"cache.os, FileCacheManager.put, get_file, get_group, __init__, CompiledKernel.__init__, compile, {LAUNCHES}",
        on("triton.cache_io", "triton") + on("triton.autotuner:wrap", "triton"),
    ),
    Patch(
        "inductor-cache-io",
        "a damaged file in inductor's cache is a miss",
        "get_target_file_path, codecache.write, load_async, write_to_disk, _backend_get, reload_cubin_path",
        on("inductor.cache_io:for_libraries", "torch._inductor.cpp_builder")
        + on("inductor.cache_io:for_sources", CODECACHE)
        + on("inductor.cache_io:for_cached_graphs", "torch._inductor.output_code")
        + on("inductor.cache_io:for_best_configs", "torch._inductor.remote_cache")
        + on("inductor.cache_io:for_cubins", HEURISTICS),
    ),
    Patch(
        "rank-store",
        "rank 0 serves a tcp:// store",
        "",
        on("distributed.rank_store", "torch.distributed"),
        Mode("AUTOPATCH_RANKS=spmd", lambda: options.current.rank_mode == "spmd"),
    ),
    Patch(
        "rank-caches",
        "each rank has its own cache folders",
        "TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR, cache_dir, get_triton_dir, FileCacheManager.__init__, "
        "_update_default_pg",
        on("distributed.rank_caches:apply_to_distributed", "torch.distributed")
        + on("distributed.rank_caches:apply_to_inductor", "torch._inductor.runtime.cache_dir_utils")
        + on("triton.cache_io:for_rank_caches", "triton"),
        Mode("AUTOPATCH_RANKS=mpmd", lambda: options.current.rank_mode == "mpmd"),
    ),
)
NAMES = tuple(patch.name for patch in PATCHES)
