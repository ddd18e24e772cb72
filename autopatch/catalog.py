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

# Where two patches wrap one function, the later one is the outer wrapper.
PATCHES = (
    Patch(
        "own-frames",
        "dynamo never compiles autopatch's own code",
        "own_frames",
        {"torch._dynamo.trace_rules": "skip_package", "torch._dynamo.eval_frame": "skip_marked_functions"},
    ),
    Patch(
        "deferred-errors",
        "errors found during an import are raised later",
        "deferred_errors",
        {"torch._dynamo": "check_at_compile", "triton": "check_at_tuning"},
    ),
    Patch(
        "settings-store",
        "the main thread's settings reach every thread",
        "settings.config_modules",
        {CONFIG: "apply"},
    ),
    Patch(
        "settings-threads",
        "threads and pool tasks inherit settings",
        "settings.threads",
        {CONFIG: "apply_for_torch"},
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
        "limits and settings come from the environment",
        "settings.environment",
        {CONFIG: "apply"},
    ),
    Patch(
        "autotune-lock",
        "Triton's autotuner is safe from threads",
        "kernels.lock",
        {"triton": "apply"},
    ),
)
