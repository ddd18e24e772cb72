"""Patch `autotune-lock`: Triton's autotuner is safe from threads.

Upstream: `Autotuner.run` keeps each call's arguments on the tuner, so another thread's launch clears them or restores
its data over ours.
Patch: those attributes are private to each thread (state.py). A hit takes no lock, and a miss goes to autotune_call.py.
Every wrapper on Autotuner is here, so `autotune-choice`, `autotune-fast-path`, `parallel-compile`, `deferred-errors`
and `triton-cache-io` have steps here too.
Fallback: declines if Autotuner has changed shape. The fast path mirrors Triton's key, so it stands aside on an untested
release.
Remove when: the Autotuner keeps no per-call state.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from itertools import repeat
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import ref

from autopatch.core import devices, versions
from autopatch.core.edits import Edits, Untested, expect, expect_function
from autopatch.core.scopes import scope_value
from autopatch.patches.config.threads import follow_helpers
from autopatch.patches.dynamo.own_frames import never_compiled

from . import cache_io, jit_compile
from .state import NO_DTYPE, PerThread, by_tuner_id, call_on, make_private, state_of

# The second and third arguments of getattr, for `map`.
_DTYPE = repeat("dtype")
_OR_NONE = repeat(NO_DTYPE)


class _Timings(PerThread):
    """Triton assigns `configs_timings` once it has cached a winner, and before it launches that."""

    def __set__(self, tuner: Any, value: Any) -> None:
        call = call_on(tuner)
        if call is None:
            vars(tuner)[self.name] = value  # no call would drop a private value, whose configs may hold the tuner
            return
        super().__set__(tuner, value)
        call.publish()


_TIMINGS = _Timings("configs_timings")


@cache
def _load(module: str) -> Any:
    """Many programs import Triton and never tune a kernel."""
    return import_module(f"{__package__}.{module}")


def for_choice(triton: Any, edits: Edits) -> None:
    expect(triton.runtime.errors, "OutOfResources", "PTXASError")
    expect(triton.compiler.errors, "CompileTimeAssertionFailure")
    expect(triton.Config, "all_kwargs")
    expect_function(triton.runtime.Autotuner, "prune_configs", "self", "kwargs")
    wrap(triton, edits)


def for_lock(triton: Any, edits: Edits) -> None:
    expect_function(triton.runtime.Autotuner, "warmup")
    run = wrap(triton, edits)
    make_private(triton.runtime.Autotuner, edits)
    follow_helpers(edits)
    _wrap_do_bench(triton.testing, edits)
    edits.set(run, "serialized", True)  # tells fla not to add its own global lock


def for_fast_path(triton: Any, edits: Edits) -> None:
    versions.TESTED["triton"].or_untested()
    expect(triton.Config, "all_kwargs")
    if not _only_locks_beneath(wrap(triton, edits), triton.runtime.autotuner):
        raise Untested("another library wrapped Autotuner.run first, so warm launches go through its wrapper")


def for_parallel_compile(triton: Any, edits: Edits) -> None:
    jit_compile.apply(triton, edits)
    wrap(triton, edits)


def for_quick_timing(triton: Any, edits: Edits) -> None:
    expect_function(triton.testing, "_summarize_statistics", "times", "quantiles", "return_mode")
    expect_function(triton.runtime.Autotuner, "_bench", "self", "args", "config")
    _wrap_do_bench(triton.testing, edits)
    wrap(triton, edits)


def wrap(triton: Any, edits: Edits) -> Any:
    autotuner = triton.runtime.autotuner
    expect(autotuner, "Autotuner", "autotune", "Config")
    decorate = autotuner.autotune([], [], do_bench=id)  # any do_bench, so as not to wake the driver
    sample = decorate(SimpleNamespace(fn=lambda: None, arg_names=[]))
    expect(sample, "cache", "base_fn", "keys", "arg_names", "pre_hook")
    run = _wrap_run(autotuner, edits)
    _wrap_pruning(autotuner.Autotuner, run, edits)
    _wrap_bench(autotuner.Autotuner, edits)
    if hasattr(sample, "warmup"):
        _wrap_warmup(autotuner.Autotuner, run, edits)
    if hasattr(sample, "check_disk_cache"):
        _wrap_result_cache(autotuner.Autotuner, run, edits)
    return run


def _wrap_run(autotuner: Any, edits: Edits) -> Any:
    beneath = expect_function(autotuner.Autotuner, "run")
    config_class = autotuner.Config
    stock_all_kwargs = getattr(config_class, "all_kwargs", None)

    # One long function on purpose: each call of a helper would cost a tenth of what it saves.
    @edits.replacing(autotuner.Autotuner, "run", hot=True)
    @never_compiled
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (patches := run.patches):
            return beneath(self, *args, **kwargs)
        state = by_tuner_id.get(id(self)) or state_of(self)
        state.reached_run = True
        plan = state.plan
        if plan is None or plan.keys != self.keys or plan.arg_names != self.arg_names:
            plan = state.plan = _load("plan").Plan(self)
        config: Any
        configs = self.configs
        if len(configs) > 1:
            values = (*args, *kwargs.values())
            call = (len(args), *kwargs, *map(getattr, values, _DTYPE, _OR_NONE))
            try:
                pick, dtype_names = plan.layouts[call]
            except (KeyError, TypeError):
                pick, dtype_names = plan.lay_out(call, kwargs)
            key = pick(values) + dtype_names
            winners = self.cache
            try:
                config = winners.get(key) if type(winners) is dict else _look_up(winners, key)
            except TypeError:  # it cannot be hashed: Triton will say so, unless a library makes the key
                config = key = None
            if config is None or (state.unpublished and key in state.unpublished):
                return _load("autotune_call").AutotuneCall(self, args, kwargs, patches, key).launch(beneath)
        else:
            config = configs[0] if configs else None
        if "autotune-fast-path" not in patches or not isinstance(config, config_class):
            return beneath(self, *args, **kwargs)
        # What the descriptors in state.py would do.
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
                known = plan.options.get(id(config))
                if known is None or known[0] != config.__dict__:
                    known = plan.note_options(config)
                return self.fn.run(*args, **kwargs, **known[1])
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            own["nargs"] = None
            shared["nargs"] = None
            if state.latest is not own:
                state.note_race(own)

    return run


def _look_up(winners: Any, key: Any) -> Any:
    """As Triton does, since a library's own mapping may have no `get`."""
    return winners[key] if key in winners else None  # noqa: SIM401


def _wrap_pruning(tuner_class: Any, run: Any, edits: Edits) -> None:
    stock_prune = expect_function(tuner_class, "prune_configs", "self")
    stock_launcher = expect_function(tuner_class, "__getitem__", "self")
    edits.set(tuner_class, "configs_timings", _TIMINGS)

    @edits.replacing(tuner_class, "prune_configs")
    def prune_configs(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The first thing that every kind of `run` does when it misses."""

        def prune() -> Any:
            configs = stock_prune(self, *args, **kwargs)
            return list(configs) if isinstance(configs, Iterator) else configs  # we read it before Triton does

        if (call := call_on(self)) is not None:
            return call.prune(prune)
        if type(self).run is run:
            return prune()
        return _load("overridden_runs").narrow(
            self, args[0] if args else kwargs.get("kwargs", {}), prune(), run.patches
        )

    @edits.replacing(tuner_class, "__getitem__", hot=True)
    def launcher(self: Any, grid: Any) -> Any:
        if type(self).run is run or "autotune-choice" not in run.patches:
            return stock_launcher(self, grid)
        return _load("overridden_runs").watched(self, stock_launcher(self, grid))


def _wrap_bench(tuner_class: Any, edits: Edits) -> None:
    stock = expect_function(tuner_class, "_bench", "self")

    @edits.replacing(tuner_class, "_bench")
    def bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = call_on(self)
        return stock(self, *args, **kwargs) if call is None else call.bench(stock, *args, **kwargs)


def _wrap_do_bench(testing: Any, edits: Edits) -> None:
    stock = expect_function(testing, "do_bench", "fn")

    @edits.replacing(testing, "do_bench")
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        call = scope_value(devices.TUNING)
        return stock(*args, **kwargs) if call is None else call.do_bench(stock, *args, **kwargs)


def _wrap_warmup(tuner_class: Any, run: Any, edits: Edits) -> None:
    stock = expect_function(tuner_class, "warmup")

    @edits.replacing(tuner_class, "warmup")
    @never_compiled
    def warmup(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _load("autotune_call").WarmupCall(self, args, kwargs, run.patches).launch(stock)


def _wrap_result_cache(tuner_class: Any, run: Any, edits: Edits) -> None:
    stock = expect_function(tuner_class, "check_disk_cache", "self", "tuning_key", "configs", "bench_fn")

    @edits.replacing(tuner_class, "check_disk_cache")
    def check_disk_cache(self: Any, tuning_key: Any, configs: Any, bench_fn: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := call_on(self)) is not None:
            bench_fn = partial(call.time_after_all, configs, bench_fn)
        check = partial(stock, self, tuning_key, configs, bench_fn, *args, **kwargs)
        return cache_io.retry(check) if "triton-cache-io" in run.patches else check()


def _only_locks_beneath(function: Any, autotuner: Any) -> bool:
    """The fast path skips everything beneath us, which is right only for wrappers that do nothing but lock."""
    while type(function) is FunctionType:
        home = function.__globals__.get("__name__", "")
        if home == autotuner.__name__ and function.__code__.co_name == "run":
            return True
        if not (home.startswith("autopatch.") or (home.startswith("fla.") and hasattr(function, "serialized"))):
            break
        function = function.__wrapped__  # type: ignore[attr-defined]
    return False
