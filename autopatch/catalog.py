"""Every patch, as data: its code is loaded only when one of its targets is."""

from __future__ import annotations

from typing import NamedTuple


class Patch(NamedTuple):
    name: str
    purpose: str
    module: str  # where its steps are, under `autopatch.`
    steps: dict[str, str]  # upstream module -> the function that patches it, once it is imported
    requires: str | None = None


CONFIG = "torch.utils._config_module"
CONVERT_FRAME = "torch._dynamo.convert_frame"
SYMBOLIC_TRACE = "torch.fx._symbolic_trace"

# Where two patches wrap one function, the later one is the outer wrapper.
PATCHES = (
    Patch(
        "own-frames",
        "dynamo never compiles autopatch's own code",
        "own_frames",
        {
            "torch._dynamo.trace_rules": "skip_package",
            "torch._dynamo.eval_frame": "skip_marked_functions",
            CONVERT_FRAME: "see_past_wrappers",
        },
    ),
    Patch(
        "deferred-errors",
        "errors found at import are raised later",
        "deferred_errors",
        {"torch._dynamo": "check_at_compile", "triton": "check_at_tuning"},
    ),
    Patch(
        "settings-store",
        "main-thread settings reach every thread",
        "settings.config_modules",
        {CONFIG: "apply"},
    ),
    Patch(
        "settings-threads",
        "threads and pool tasks inherit settings",
        "settings.threads",
        {CONFIG: "apply_for_torch", "triton": "apply_for_triton"},
    ),
    Patch(
        "settings-compile",
        "one compile sees one set of values",
        "settings.compiles",
        {CONVERT_FRAME: "apply_to_dynamo", "torch._inductor.compile_fx": "apply_to_inductor"},
        requires="settings-store",
    ),
    Patch(
        "settings-env",
        "limits come from the environment",
        "settings.environment",
        {CONFIG: "apply"},
    ),
    Patch(
        "keep-global-state",
        "a compile keeps others' dtype changes",
        "compile.global_state",
        {CONVERT_FRAME: "apply"},
    ),
    Patch(
        "compile-once",
        "threads that miss together compile once",
        "compile.once",
        {CONVERT_FRAME: "apply"},
    ),
    Patch(
        "limit-report",
        "a recompile limit hit is explained",
        "compile.limit_hits",
        {CONVERT_FRAME: "apply"},
    ),
    Patch(
        "fullgraph-count",
        "threads keep off each other's frame count",
        "compile.frame_count",
        {"torch._dynamo.eval_frame": "apply"},
    ),
    Patch(
        "dynamic-option",
        "dynamic= holds for the calling thread alone",
        "compile.dynamic_option",
        {"torch._dynamo.eval_frame": "apply"},
    ),
    Patch(
        "compile-metrics",
        "a first backward can overlap other compiles",
        "compile.metrics",
        {"torch._dynamo.utils": "apply"},
    ),
    Patch(
        "tracing-flags",
        "is_compiling() and its kin are per thread",
        "compile.flags",
        {"torch.compiler": "apply_to_compiler", SYMBOLIC_TRACE: "apply_to_fx"},
    ),
    Patch(
        "fx-turns",
        "an FX trace does not disturb other threads",
        "compile.fx_turns",
        {SYMBOLIC_TRACE: "apply_to_fx", CONVERT_FRAME: "apply_to_dynamo"},
    ),
    Patch(
        "fx-lazy-code",
        "threads can first call a graph together",
        "compile.lazy_graphs",
        {"torch.fx._lazy_graph_module": "apply"},
    ),
    Patch(
        "fake-device-guard",
        "a compile outlives an earlier one's thread",
        "compile.device_guard",
        {"torch._subclasses.fake_tensor": "apply"},
    ),
    Patch(
        "cudagraph-threads",
        "reduce-overhead works on any thread",
        "compile.cudagraphs",
        {"torch._inductor.cudagraph_trees": "apply"},
    ),
    Patch(
        "inductor-autotune-lock",
        "inductor's autotuner is safe from threads",
        "compile.inductor_tuner",
        {"torch._inductor.runtime.triton_heuristics": "apply"},
    ),
    Patch(
        "late-compile",
        "threads can compile after main has returned",
        "compile.late",
        {
            "torch": "import_pools_in_time",
            "torch._inductor.async_compile": "apply_to_async_compile",
            "torch._inductor.select_algorithm": "apply_to_select_algorithm",
        },
    ),
    Patch(
        "autotune-choice",
        "pins, recording and agreement between ranks",
        "kernels.choice",
        {"triton": "apply"},
    ),
    Patch(
        "autotune-lock",
        "Triton's autotuner is safe from threads",
        "kernels.lock",
        {"triton": "apply"},
    ),
    Patch(
        "autotune-fast-path",
        "a warm launch takes no lock",
        "kernels.fast_path",
        {"triton": "apply"},
        requires="autotune-lock",
    ),
    Patch(
        "inductor-pins",
        "pins with no key hold under torch.compile",
        "kernels.inductor_pins",
        {"torch._higher_order_ops.triton_kernel_wrap": "apply"},
    ),
    Patch(
        "triton-allocator",
        "set_allocator reaches other threads",
        "kernels.allocator",
        {"triton": "apply"},
    ),
    Patch(
        "triton-kernel-load",
        "no thread sees a half-loaded kernel",
        "kernels.loading",
        {"triton": "apply"},
    ),
    Patch(
        "triton-cache-io",
        "passing cache folder errors are retried",
        "kernels.cache_io",
        {"triton": "apply"},
    ),
    Patch(
        "rank-store",
        "rank 0 serves a tcp:// store",
        "ranks.stores",
        {"torch.distributed": "serve_from_rank_zero"},
    ),
    Patch(
        "rank-caches",
        "each rank has its own cache folders",
        "ranks.caches",
        {
            "torch.distributed": "apply_to_distributed",
            "torch._inductor.runtime.cache_dir_utils": "apply_to_inductor",
            "triton": "apply_to_triton",
        },
    ),
)
