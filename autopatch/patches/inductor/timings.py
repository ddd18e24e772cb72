"""For `inductor-choice`: the choices that shape a graph. Templates, fusions, split sizes, padding and multi-kernels.

These depend on each other through sums of times, so the times themselves are pinned and agreed on. With the same
times, inductor makes the same graph. Its own caches of times get only what this process has measured.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.scopes import scope_value
from autopatch.pins import decide
from autopatch.pins.launch import ChoiceKey, Items

from .choices import about_kernel, choice_key, decided, run_timing
from .kernel_names import IS_CANDIDATE, id_of

Times = Sequence[float]  # milliseconds; infinite for what cannot run


def _times(
    asked: ChoiceKey, count: int, measure: Callable[[], Times], first: Callable[[], Times], **how: bool
) -> Times:
    def as_config(find: Callable[[], Times]) -> Items:
        return (("ms", tuple(float(f"{ms:.5g}") for ms in times)),) if (times := find()) else ()

    config = decided(asked, partial(_fits, count), partial(as_config, measure), partial(as_config, first), **how)
    return config[0][1] if config else ()


def _fits(count: int, config: Items) -> bool:
    times = dict(config).get("ms")
    return type(times) is tuple and (len(config), len(times)) == (1, count) and {*map(type, times)} <= {int, float}


def _only(place: int, count: int) -> Times:
    return [1.0 if other == place else math.inf for other in range(count)]


def for_templates(codecache: Any, edits: Edits) -> None:
    expect(codecache, "PersistentCache")
    stock = expect_function(codecache.PersistentCache, "lookup", "self", "choices", "op", "inputs", "benchmark")

    @edits.replacing(codecache.PersistentCache, "lookup")
    def lookup(self: Any, choices: Any, op: str, inputs: str, benchmark: Any, *args: Any, **kwargs: Any) -> Any:
        if not choices or scope_value(IS_CANDIDATE):
            return stock(self, choices, op, inputs, benchmark, *args, **kwargs)
        offered = _with_failed(choices)
        precision = sys.modules["torch"].backends.cuda.matmul
        hints = [hint for hint in (*args, *kwargs.values()) if hint is not None]
        inputs_of_choice = op, inputs, hints, getattr(precision, "fp32_precision", None), list(map(_identity, offered))
        asked = choice_key(op, choices[0].layout.device.type, *inputs_of_choice)
        if benchmark is None:  # inductor asks whether it needs to compile all the choices
            known = decide.is_answered(asked, partial(_fits, len(offered)))
            return (
                dict.fromkeys(choices, math.inf) if known else stock(self, choices, op, inputs, None, *args, **kwargs)
            )
        measured: dict[Any, float] = {}

        def measure() -> Times:
            measured.update(run_timing(stock, self, choices, op, inputs, benchmark, *args, **kwargs))
            can_run = any(map(math.isfinite, measured.values()))
            return [measured.get(choice, math.inf) for choice in offered] if can_run else []

        def first() -> Times:
            """As torch's deterministic mode, a library's kernel if there is one. But only one that runs."""
            for choice in sorted(choices, key=lambda choice: type(choice).__name__ != "ExternKernelCaller"):
                measured.update(run_timing(benchmark, [choice]))
                if math.isfinite(measured[choice]):
                    return _only(offered.index(choice), len(offered))
            return []

        times = _times(asked, len(offered), measure, first)
        return {choice: times[offered.index(choice)] for choice in choices} if times else measured


def _with_failed(choices: list[Any]) -> list[Any]:
    """Inductor drops what it could not compile, which a process that compiles only the winner does not learn."""
    for choice in choices:
        vars(choice).setdefault("_autopatch_family", choices)  # the list that it was first offered in
    family = choices[0]._autopatch_family
    failed = [choice for choice in family if getattr(choice, "failed", False)]
    return list(dict.fromkeys([*(choice for choice in family if choice in failed or choice in choices), *choices]))


def _identity(choice: Any) -> str:
    if path := getattr(getattr(choice, "bmreq", None), "module_path", None):
        # A Triton template's own key covers the lines above the code, which have the GPU's index.
        return f"{choice.description} {Path(path).read_text(encoding='utf-8').partition('@triton.jit')[2]}"
    return re.sub(r"(cuda|xpu):\d+|index=\d+", "", choice.hash_key())


def for_fusions(triton_codegen: Any, edits: Edits) -> None:
    expect(triton_codegen, "TritonScheduling")
    stock = expect_function(triton_codegen.TritonScheduling, "benchmark_codegened_module", "self", "mod")

    @edits.replacing(triton_codegen.TritonScheduling, "benchmark_codegened_module")
    def benchmark(self: Any, mod: Any, *args: Any, **kwargs: Any) -> Any:
        def measure() -> Times:
            return [run_timing(stock, self, mod, *args, **kwargs)[0]]

        def first() -> Times:
            """With equal times, inductor fuses what compiles and keeps the split size that it began with."""
            try:
                mod.triton_.precompile()
            except Exception:  # stock's timing also rates a candidate that fails as infinitely slow, and drops it
                return [math.inf]
            return [1.0]

        asked = about_kernel(mod.triton_, "time")._replace(name="fusion")
        return _times(asked, 1, measure, first)[0], mod.__file__


def for_fusion_order(scheduler: Any, edits: Edits) -> None:
    """Fusions that compete are tried in the order in which their compiles end, unless they name no future."""
    stock = expect_function(scheduler.Scheduler, "speedup_by_fusion", "self")

    @edits.replacing(scheduler.Scheduler, "speedup_by_fusion")
    def in_graph_order(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if getattr(result, "future", None):
            result.future = None  # its function waits for the compile itself
        return result


def for_padding(pad_mm: Any, edits: Edits) -> None:
    comparison = "is_padded_faster" if hasattr(pad_mm, "is_padded_faster") else "should_pad"
    compare = expect_function(pad_mm, comparison, "key", "ori_time", "pad_time")
    cached = expect_function(pad_mm, "get_cached_should_pad", "key")

    def fits(config: Items) -> bool:
        return [(name, type(value)) for name, value in config] == [("pad", bool)]

    def decide_on(key: str, own: bool | None) -> bool | None:
        asked = choice_key("pad_mm", "gpu", key)
        config = decided(asked, fits, lambda: () if own is None else (("pad", bool(own)),), lambda: (("pad", False),))
        return config[0][1] if config else None

    @edits.replacing(pad_mm, "get_cached_should_pad")
    def before_timing(key: str) -> bool | None:
        return decide_on(key, cached(key))

    @edits.replacing(pad_mm, comparison)
    def after_timing(key: str, ori_time: float, pad_time: float) -> bool | None:
        return decide_on(key, compare(key, ori_time, pad_time))


def for_multi_kernels(multi_kernel: Any, edits: Edits) -> None:
    expect(multi_kernel, "MultiKernelCall")
    expect_function(multi_kernel.MultiKernelCall, "load_cache", "self")
    stock = expect_function(multi_kernel.MultiKernelCall, "benchmark_sub_kernels", "self")

    @edits.replacing(multi_kernel.MultiKernelCall, "load_cache")
    def leave_cache_alone(self: Any) -> None:
        self.disable_cache = True

    @edits.replacing(multi_kernel.MultiKernelCall, "benchmark_sub_kernels")
    def benchmark(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        parts = [id_of(kernel) for kernel in self.kernels]
        count = len(self.kernels)
        asked = about_kernel(self.kernels[0], parts)._replace(name="multi_kernel")
        return list(_times(asked, count, partial(stock, self, *args, **kwargs), partial(_only, 0, count), bakes=False))
