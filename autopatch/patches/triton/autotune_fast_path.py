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
from autopatch.core.errors import Untested
from autopatch.patches.dynamo.own_frames import never_compiled

from .runs import is_tritons_run, our_runs
from .state import by_tuner_id


def apply(triton: Any, edits: Edits) -> None:
    config_class = triton.Config
    stock_all_kwargs = config_class.all_kwargs
    if not is_tritons_run(triton.runtime.Autotuner.run):
        raise Untested("another library wrapped Autotuner.run first, so warm launches go through its wrapper")

    @edits.replacing(triton.runtime, "Autotuner.run")
    @never_compiled
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = by_tuner_id.get(id(self))
        if state is None or state.plan is None or state.plan.plain_class is not type(self) or not edits.is_on:
            return run.__wrapped__(self, *args, **kwargs)
        _, config = state.plan.look_up(self, state, args, kwargs)
        if not isinstance(config, config_class):
            return run.__wrapped__(self, *args, **kwargs)
        # This is what the descriptors of `autotune-lock` would do, without the cost of calling them.
        own = state.thread.__dict__
        shared = self.__dict__
        own["best_config"] = ref(config)
        shared["best_config"] = config
        state.latest = own
        own["nargs"] = args
        shared["nargs"] = args
        try:
            if config.pre_hook is not None:
                config.pre_hook({**self.nargs, **kwargs, **config.all_kwargs()})
            elif type(config).all_kwargs is stock_all_kwargs:
                known = state.plan.options.get(id(config))
                if known is None or known[0] != config.__dict__:
                    known = state.plan.note_options(config)
                return self.fn.run(*args, **kwargs, **known[1])
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            own["nargs"] = None
            shared["nargs"] = None
            if state.latest is not own:
                state.note_race(own)

    our_runs.add(run)
