"""The choices that shape a graph. Templates, fusions, split sizes, padding and multi-kernels.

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

from autopatch.core.edits import Edits
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.shapes import expect_function
from autopatch.core.steps import Step, answer
from autopatch.patches.inductor.kernel_names import IS_CANDIDATE, id_of
from autopatch.pins import decide
from autopatch.pins.launch import ChoiceKey, Items

from .choices import WINNER_SHAPES_GRAPH, about_kernel, choice_key, decided, run_timing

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


def apply_to_templates(codecache: Any, edits: Edits) -> None:
    @edits.replacing(codecache, "PersistentCache.lookup")
    def lookup(cache: Any, /, choices: Any, op: Any, inputs: Any, benchmark: Any, *args: Any, **kwargs: Any) -> Any:
        stock = partial(lookup.__wrapped__, cache, choices, op, inputs, benchmark, *args, **kwargs)
        if not choices or scope_value(IS_CANDIDATE) or not edits.is_on:
            return stock()
        hints = [hint for hint in (*args, *kwargs.values()) if hint is not None]
        return _time_templates(stock, choices, op, inputs, benchmark, hints)


def _time_templates(stock: Callable[[], Any], choices: Any, op: Any, inputs: Any, benchmark: Any, hints: Any) -> Any:
    offered = _with_failed(choices)
    precision = sys.modules["torch"].backends.cuda.matmul
    inputs_of_choice = op, inputs, hints, getattr(precision, "fp32_precision", None), list(map(_identity, offered))
    asked = choice_key(op, choices[0].layout.device.type, *inputs_of_choice)
    if benchmark is None:  # inductor asks whether it needs to compile all the choices
        known = decide.is_answered(asked, partial(_fits, len(offered)))
        return dict.fromkeys(choices, math.inf) if known else stock()
    measured: dict[Any, float] = {}

    def measure() -> Times:
        measured.update(run_timing(stock))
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


def apply_to_fusions(triton_codegen: Any, edits: Edits) -> None:
    @edits.replacing(triton_codegen, "TritonScheduling.benchmark_codegened_module")
    def benchmark(scheduling: Any, /, mod: Any, *args: Any, **kwargs: Any) -> Any:
        stock = partial(benchmark.__wrapped__, scheduling, mod, *args, **kwargs)
        if not edits.is_on:
            return stock()
        if kwargs.get("skip_perf_cache"):  # the caller wants the kernel's winner for a combo kernel, and not its time
            return Scope({WINNER_SHAPES_GRAPH: True}).run(stock)
        return _time_fusion(stock, mod)


def _time_fusion(stock: Callable[[], Any], mod: Any) -> Any:
    def measure() -> Times:
        return [run_timing(stock)[0]]

    def first() -> Times:
        """With equal times, inductor fuses what compiles and keeps the split size that it began with."""
        try:
            mod.triton_.precompile()
        except Exception:  # stock's timing also rates a candidate that fails as infinitely slow, and drops it
            return [math.inf]
        return [1.0]

    asked = about_kernel(mod.triton_, "time")._replace(name="fusion")
    return _times(asked, 1, measure, first)[0], mod.__file__


def apply_to_fusion_order(scheduler: Any, edits: Edits) -> None:
    edits.wrap(scheduler, "Scheduler.speedup_by_fusion", _in_graph_order)


def _in_graph_order(*args: Any, **kwargs: Any) -> Step:
    """Fusions that compete are tried in the order in which their compiles end, unless they name no future."""
    result = yield
    if getattr(result, "future", None):
        result.future = None  # its function waits for the compile itself
    return result


def apply_to_padding(pad_mm: Any, edits: Edits) -> None:
    comparison = "is_padded_faster" if hasattr(pad_mm, "is_padded_faster") else "should_pad"
    expect_function(pad_mm, comparison, "key", "ori_time", "pad_time")
    edits.wrap(pad_mm, comparison, _decide_padding)
    edits.wrap(pad_mm, "get_cached_should_pad", _decide_padding)


def _decide_padding(key: Any, *args: Any, **kwargs: Any) -> Step:
    """Ask `pins/` whether to pad. Inductor's own answer is None until it has timed both ways."""

    def fits(config: Items) -> bool:
        return [(name, type(value)) for name, value in config] == [("pad", bool)]

    own = yield
    asked = choice_key("pad_mm", "gpu", key)
    config = decided(asked, fits, lambda: () if own is None else (("pad", bool(own)),), lambda: (("pad", False),))
    return config[0][1] if config else None


def apply_to_multi_kernels(multi_kernel: Any, edits: Edits) -> None:
    edits.wrap(multi_kernel, "MultiKernelCall.load_cache", _leave_cache_alone)

    @edits.replacing(multi_kernel, "MultiKernelCall.benchmark_sub_kernels")
    def benchmark(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = partial(benchmark.__wrapped__, call, *args, **kwargs)
        return _time_sub_kernels(stock, call) if edits.is_on else stock()


def _leave_cache_alone(call: Any, /, *args: Any, **kwargs: Any) -> Step:
    call.disable_cache = True
    return answer(None)


def _time_sub_kernels(stock: Callable[[], Any], call: Any) -> Any:
    count = len(call.kernels)
    asked = about_kernel(call.kernels[0], [id_of(kernel) for kernel in call.kernels])._replace(name="multi_kernel")
    return list(_times(asked, count, stock, partial(_only, 0, count), shapes_graph=False))
