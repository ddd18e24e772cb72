"""Patch `autotune-fast-path`: a warm launch does less work than on stock.

Upstream: each launch builds two dicts, the names of its dtypes and its config's options again.
Patch: keep what launches have in common (plan.py), and call the kernel directly.
Fallback: it mirrors Triton's `run`, so it stands aside on an untested release, and beneath another library's wrapper.
Remove when: Triton's own warm launch is as quick.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

from autopatch.core.edits import Edits
from autopatch.core.errors import Unsuitable
from autopatch.core.steps import Args, Kwargs

from . import autotuner
from .runs import is_tritons_run
from .state import TunerState


def apply(triton: Any, edits: Edits) -> None:
    stock_all_kwargs = triton.Config.all_kwargs
    if not is_tritons_run(triton.runtime.Autotuner.run):
        raise Unsuitable("another library wrapped Autotuner.run first, so warm launches go through its wrapper")

    def launch(tuner: Any, state: TunerState, config: Any, args: Args, kwargs: Kwargs) -> Any:
        # This is what the descriptors of `autotune-lock` would do, without the cost of calling them.
        own = state.thread.__dict__
        shared = tuner.__dict__
        own["best_config"] = ref(config)
        shared["best_config"] = config
        state.latest = own
        own["nargs"] = args
        shared["nargs"] = args
        try:
            if config.pre_hook is not None:
                config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
            if config.pre_hook is not None or type(config).all_kwargs is not stock_all_kwargs:
                return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            known = state.plan.options.get(id(config))
            if known is None or known[0] != config.__dict__:
                known = state.plan.note_options(config)
            return tuner.fn.run(*args, **kwargs, **known[1])
        finally:
            own["nargs"] = None
            shared["nargs"] = None
            if state.latest is not own:
                state.note_race(own)

    edits.add(autotuner.warm_launch, launch)
