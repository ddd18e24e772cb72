"""Every patch, declared once. docs/patches.md and the tests' lists are made from this; no patch's code is loaded.

A patch's code is the file or folder that bears its name. Where patches add steps to one function, the later runs first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autopatch import pins
from autopatch.core import events, options, versions


class Stage(NamedTuple):
    """A part of a patch."""

    function: str  # an attribute of the patch's module, such as "apply" or "timings.apply_to_padding"
    modules: tuple[str, ...]  # the function runs once all of these are imported, and gets the first

    @property
    def library(self) -> str:
        return self.modules[0].partition(".")[0]


class Mode(NamedTuple):
    """Something that only some programs have, such as a variable or a pin. It may come at any time."""

    text: str
    is_on: Callable[[], object]

    def __str__(self) -> str:
        return f"with {self.text}"


class Patch(NamedTuple):
    name: str
    folder: str  # under `autopatch.patches`
    purpose: str
    stages: tuple[Stage, ...]
    needed: versions.Span | Mode | None = None  # None means always. A patch that is not needed is not loaded
    requires: str | None = None
    brings: tuple[str, ...] = ()  # AUTOPATCH_ONLY adds these, because the patch needs them on some releases
    is_opt_in: bool = False  # it has to guess, so it needs AUTOPATCH_ENABLE
    tested_only: bool = False  # it depends on upstream's control flow, so it stands aside on an untested release
    honours: Mode | None = None  # if the patch is off while this mode is on, we warn

    def why_not_needed(self) -> str:
        """Return the reason, or an empty string if the patch is needed. Its library must be imported by now."""
        if isinstance(self.needed, Mode) and not self.needed.is_on():
            return f"only needed {self.needed}"
        if isinstance(self.needed, versions.Span) and not self.needed.holds():
            return f"only {self.needed} needs it"
        return ""


def on(*modules: str, do: str = "apply") -> tuple[Stage, ...]:
    return (Stage(do, modules),)


def _may_defer_errors() -> bool:
    return bool(options.current.strict or options.current.config or MPMD.is_on())


def _has_settings() -> bool:
    chosen = options.current
    limits = chosen.recompile_limit, chosen.accumulated_recompile_limit, chosen.fail_on_recompile_limit_hit
    return bool(chosen.config) or limits != (None, None, None)


def _cannot_move_outputs() -> bool:
    is_disabled = "cudagraph-sharing" in events.disabled
    return "cudagraph-sharing" in events.declined or (versions.CUDA_GRAPHS_ON_ONE_THREAD.holds() and not is_disabled)


CONFIG = "torch.utils._config_module"
FRAMES = "torch._dynamo.convert_frame", "torch._dynamo"  # all that wrap a frame's compile wait for the same modules
HEURISTICS = "torch._inductor.runtime.triton_heuristics"
SYMBOLIC_TRACE = "torch.fx._symbolic_trace"
COMPILE_FX = "torch._inductor.compile_fx"
CODECACHE = "torch._inductor.codecache"
PASSES = "torch._inductor.fx_passes"
TREES = "torch._inductor.cudagraph_trees"
PINS = Mode("pins", lambda: pins.exist)
CHOICES = Mode("pins, AUTOPATCH_RECORD, AUTOPATCH_UNPINNED or spmd", pins.asked_for)
SETTINGS = Mode("a limit variable or AUTOPATCH_CONFIG", _has_settings)
SPMD = Mode("AUTOPATCH_RANKS=spmd", lambda: options.current.rank_mode == "spmd")
MPMD = Mode("AUTOPATCH_RANKS=mpmd", lambda: options.current.rank_mode == "mpmd")
INDUCTORS_CHOICES = Mode("inductor pins, AUTOPATCH_RECORD, AUTOPATCH_UNPINNED or spmd", pins.reach_inductor)

PATCHES = (
    Patch("own-frames", "dynamo", "dynamo never compiles autopatch's own code", on("torch._dynamo.trace_rules")),
    Patch(
        "deferred-errors",
        "dynamo",
        "errors found at import are raised later",
        on("torch._dynamo") + on("triton", do="apply_to_triton"),
        Mode("AUTOPATCH_STRICT, AUTOPATCH_CONFIG or mpmd", _may_defer_errors),
    ),
    Patch(
        "settings-store", "config", "main-thread settings reach every thread", on(CONFIG), versions.SETTINGS_PER_CONTEXT
    ),
    Patch(
        "settings-threads",
        "config",
        "threads and pool tasks inherit settings",
        on(CONFIG) + on("triton", do="apply_to_triton"),
    ),
    Patch(
        "settings-env",
        "config",
        "limits come from the environment",
        on(CONFIG) + on("torch._dynamo", do="apply_to_dynamo"),
        SETTINGS,
        honours=SETTINGS,
    ),
    Patch(
        "settings-children",
        "config",
        "spawned processes inherit assignments",
        on(CONFIG)
        + on("multiprocessing.spawn", CONFIG, do="wrap_spawn")
        + on("joblib.externals.loky.backend.spawn", "joblib", CONFIG, do="wrap_spawn")
        + on("loky.backend.spawn", "loky", CONFIG, do="wrap_spawn"),
    ),
    Patch(
        "tracing-flags",
        "compat",
        "is_compiling() and its kin are per thread",
        on("torch.compiler") + on(SYMBOLIC_TRACE, do="apply_to_fx"),
        versions.SHARED_TRACING_FLAGS,
    ),
    Patch(
        "fx-turns",
        "fx",
        "an FX trace does not disturb other threads",
        on(SYMBOLIC_TRACE)
        + on("torch.fx.experimental.proxy_tensor", do="apply_to_make_fx")
        + on("torch.export._trace", do="apply_to_exports")
        + on("torch.export.exported_program", do="apply_to_decompositions")
        + on(*FRAMES, do="apply_to_compiles"),
        tested_only=True,
    ),
    Patch(
        "fx-lazy-code",
        "fx",
        "threads can first call a graph together",
        on("torch.fx._lazy_graph_module"),
        tested_only=True,
    ),
    Patch(
        "settings-compile",
        "dynamo",
        "one compile sees one set of values",
        on(*FRAMES) + on(COMPILE_FX, do="apply_to_inductor"),
        versions.SETTINGS_PER_CONTEXT,
        requires="settings-store",
    ),
    Patch(
        "limit-report",
        "dynamo",
        "compiles are reported, and a limit hit explained",
        on(*FRAMES) + on(COMPILE_FX, do="apply_to_inductor"),
    ),
    Patch("keep-global-state", "dynamo", "a compile keeps others' dtype changes", on(*FRAMES), tested_only=True),
    Patch("compile-once", "dynamo", "threads share a compile that all need", on(*FRAMES), tested_only=True),
    Patch(
        "safe-reset",
        "compat",
        "reset() does not crash other threads' calls",
        on(*FRAMES),
        versions.RESET_FREES_WHAT_IS_IN_USE,
    ),
    Patch(
        "keep-random-streams",
        "dynamo",
        "a compile does not rewind others' draws",
        on(*FRAMES) + on(f"{PASSES}.pad_mm", do="apply_to_inductor"),
        is_opt_in=True,
        tested_only=True,
        honours=Mode("AUTOPATCH_ENABLE=keep-random-streams", lambda: True),
    ),
    Patch(
        "stance-blocks",
        "dynamo",
        "a thread's set_stance block is its own",
        on("torch._dynamo.decorators", "torch._dynamo.eval_frame")
        + on("torch._dynamo.utils", do="apply_to_graph_breaks"),
        tested_only=True,
    ),
    Patch("fork-guard", "dynamo", "a child forked during a compile does not hang", on("torch")),
    Patch("export-load", "export", "threads can load exported programs together", on("torch._export.serde.serialize")),
    Patch(
        "fullgraph-count",
        "compat",
        "fullgraph=True counts frames for each thread",
        on("torch._dynamo.eval_frame"),
        versions.SHARED_FRAME_COUNT,
    ),
    Patch(
        "dynamic-option",
        "compat",
        "dynamic= holds for the calling thread alone",
        on(CONFIG, "torch._dynamo.eval_frame"),
        versions.SETTINGS_PER_PROCESS,
    ),
    Patch(
        "compile-metrics",
        "compat",
        "a first backward can overlap other compiles",
        on("torch._dynamo.utils"),
        versions.SHARED_COMPILE_METRICS,
    ),
    Patch(
        "fake-device-guard",
        "compat",
        "a compile outlives an earlier one's thread",
        on("torch._subclasses.fake_tensor"),
        versions.DEVICE_GUARD_DIES_WITH_THREAD,
    ),
    Patch(
        "inductor-turns",
        "inductor",
        "threads can call inductor directly",
        on(f"{PASSES}.pre_grad")
        + on(f"{PASSES}.joint_graph")
        + on(f"{PASSES}.post_grad")
        + on(f"{PASSES}.freezing_patterns")
        + on("torch._functorch._aot_autograd.runtime_wrappers", do="apply_to_backward"),
        requires="fx-turns",
        tested_only=True,
    ),
    Patch(
        "late-compile",
        "inductor",
        "threads can compile after main has returned",
        on("torch")
        + on("torch._inductor.async_compile", do="apply_to_async_compile")
        + on("torch._inductor.select_algorithm", do="apply_to_select_algorithm"),
    ),
    Patch(
        "cudagraph-threads",
        "compat",
        "reduce-overhead works on any thread",
        on(TREES),
        versions.CUDA_GRAPHS_ON_ONE_THREAD,
    ),
    Patch(
        "cudagraph-sharing",
        "cudagraphs",
        "each caller of a CUDA graph gets its answer",
        on(TREES) + on(COMPILE_FX, do="apply_to_inductor"),
        brings=("cudagraph-threads", "cudagraph-copies"),
        tested_only=True,
    ),
    Patch(
        "cudagraph-reuse",
        "cudagraphs",
        "a new thread takes over an ended one's graphs",
        on(TREES),
        requires="cudagraph-sharing",
        tested_only=True,
    ),
    Patch(
        "cudagraph-copies",
        "cudagraphs",
        "a worker thread gets copies of outputs",
        on(COMPILE_FX) + on(TREES, do="apply_to_trees"),
        Mode("torch up to 2.12, or where cudagraph-sharing declines", _cannot_move_outputs),
    ),
    Patch(
        "capture-turns",
        "cudagraphs",
        "a tuning or synchronize waits for a capture",
        on("torch") + on(HEURISTICS, do="apply_to_inductor"),
        tested_only=True,
    ),
    Patch(
        "inductor-pins",
        "inductor",
        "pins with no key hold under torch.compile",
        on("torch._higher_order_ops.triton_kernel_wrap")
        + on(CODECACHE, "torch._inductor.output_code", do="apply_to_keys"),
        PINS,
        tested_only=True,
        honours=PINS,
    ),
    Patch(
        "inductor-choice",
        "inductor",
        "pins, recording and agreement in inductor",
        on(HEURISTICS)
        + on(CODECACHE, do="timings.apply_to_templates")
        + on("torch._inductor.codegen.triton", do="timings.apply_to_fusions")
        + on("torch._inductor.scheduler", do="timings.apply_to_fusion_order")
        + on(f"{PASSES}.pad_mm", do="timings.apply_to_padding")
        + on("torch._inductor.codegen.multi_kernel", do="timings.apply_to_multi_kernels")
        + on(CODECACHE, "torch._inductor.output_code", do="cached_graphs.apply")
        + on("torch._inductor.runtime.benchmarking", do="uncovered.apply"),
        INDUCTORS_CHOICES,
        tested_only=True,
        honours=INDUCTORS_CHOICES,
    ),
    Patch(
        "inductor-autotune-lock",
        "inductor",
        "inductor's autotuner is safe from threads",
        on(HEURISTICS),
        tested_only=True,
    ),
    Patch(
        "inductor-cache-io",
        "inductor",
        "a damaged or full inductor cache is survived",
        on(CODECACHE)
        + on("torch._inductor.runtime.cache_dir_utils", do="apply_to_folder")
        + on("torch._inductor.output_code", do="apply_to_graphs")
        + on("torch._inductor.remote_cache", do="apply_to_best_configs")
        + on(HEURISTICS, do="apply_to_cubins"),
    ),
    Patch("triton-cache-io", "triton", "a damaged or full Triton cache is survived", on("triton")),
    Patch(
        "autotune-choice",
        "triton",
        "pins, recording and agreement between ranks",
        on("triton"),
        CHOICES,
        honours=CHOICES,
    ),
    Patch("autotune-lock", "triton", "Triton's autotuner is safe from threads", on("triton")),
    Patch(
        "autotune-fast-path",
        "triton",
        "a warm launch does less work than stock",
        on("triton"),
        requires="autotune-lock",
        tested_only=True,
    ),
    Patch("parallel-compile", "triton", "a cold kernel's configs compile in parallel", on("triton"), tested_only=True),
    Patch("quick-timing", "triton", "a kernel's configs are timed briefly", on("triton"), tested_only=True),
    Patch(
        "jit-report",
        "triton",
        "each compile of a Triton kernel is reported",
        on("triton") + on("triton.experimental.gluon._runtime", do="apply_to_gluon"),
    ),
    Patch("kernel-compile-once", "triton", "threads share a plain kernel's compile", on("triton"), tested_only=True),
    Patch(
        "triton-allocator",
        "triton",
        "set_allocator reaches other threads",
        on("triton") + on(HEURISTICS, "triton", do="apply_to_inductor"),
        versions.ALLOCATOR_PER_CONTEXT,
    ),
    Patch("triton-kernel-load", "triton", "no thread sees a half-loaded kernel", on("triton"), tested_only=True),
    Patch(
        "rank-store",
        "distributed",
        "rank 0 serves a tcp:// store",
        on("torch.distributed"),
        SPMD,
    ),
    Patch(
        "rank-caches",
        "distributed",
        "each rank has its own cache folders",
        on("torch.distributed")
        + on("torch._inductor.runtime.cache_dir_utils", do="apply_to_inductor")
        + on("triton", do="apply_to_triton"),
        MPMD,
        honours=MPMD,
    ),
    Patch(
        "untested-warning",
        "compat",
        "a second thread is told which patches are off",
        on(*FRAMES) + on("triton", do="apply_to_triton"),
        Mode("a release on which patches stand aside", lambda: events.untested),
    ),
)
NAMES = tuple(patch.name for patch in PATCHES)
