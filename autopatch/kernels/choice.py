"""Patch `autotune-choice`: pins, AUTOPATCH_UNPINNED, recording and agreement between ranks.

Triton asks `key in self.cache`, tunes if not, and stores the winner. During one launch on one thread,
`self.cache` is a Chooser that answers the first and hears the last. So Triton still makes the key.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, MutableMapping
from types import SimpleNamespace
from typing import Any

from .. import AutopatchError, journal, options, problems
from ..edits import Edits, expect, expect_function
from ..own_frames import never_compiled
from ..pins import record
from ..pins.file import Pin
from ..ranks import agreement
from .launch import Launch, identify
from .pinning import pinned_config, warn_of_impossible_keys
from .state import state_of


class Chooser(MutableMapping[Any, Any]):
    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._cache: MutableMapping[Any, Any] = vars(tuner)["cache"]
        self._call = tuner, args, kwargs
        self._launch: Launch | None = None  # set by the launch's one miss
        self._key: Any = None
        self._tuning_since: float | None = None
        # For AUTOPATCH_UNPINNED=first. Other threads must not see a config until it is known to run.
        self._untried: list[Any] = []

    def __contains__(self, key: object) -> bool:
        if key in self._cache:
            return True
        if self._launch is None:
            self._key, self._launch = key, Launch(*self._call)
            self._choose(self._launch)
        return key in self._cache or (bool(self._untried) and key == self._key)

    def __getitem__(self, key: Any) -> Any:
        return self._untried[0] if self._untried and key == self._key else self._cache[key]

    def __setitem__(self, key: Any, config: Any) -> None:
        if self._launch is not None and self._tuning_since is not None and key == self._key:
            seconds, self._tuning_since = time.perf_counter() - self._tuning_since, None
            journal.count(journal.kernels, self._launch.kernel, tuned=1, tuning_seconds=seconds)
            config = agreement.publish(self._launch, config)
            _record(self._launch, config)
        self._cache[key] = config

    def __delitem__(self, key: Any) -> None:
        del self._cache[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cache)

    def __len__(self) -> int:
        return len(self._cache)

    def _choose(self, launch: Launch) -> None:
        problems.raise_deferred()
        warn_of_impossible_keys(launch)
        if (config := pinned_config(launch)) is not None:
            self._use(launch, config, "pinned")
        elif options.current.unpinned == "error":
            raise AutopatchError(
                f"no pin for {launch.kernel} with key {launch.key} and dtypes {list(launch.dtypes)} on "
                f"{launch.device}, and AUTOPATCH_UNPINNED=error. AUTOPATCH_RECORD=FILE records pins."
            )
        elif options.current.unpinned == "first":
            self._untried = list(launch.valid_configs)
            _reset_arguments(launch, self._untried[0])
        elif (config := agreement.look_up(launch)) is not None:
            self._use(launch, config, "adopted")
            _record(launch, config)
        else:
            self._tuning_since = time.perf_counter()

    def _use(self, launch: Launch, config: Any, how: str) -> None:
        _reset_arguments(launch, config)
        self._cache[self._key] = config
        journal.count(journal.kernels, launch.kernel, **{how: 1})

    def try_next(self) -> bool:
        self._untried = self._untried[1:]
        return bool(self._untried)

    def confirm(self) -> None:
        if self._launch is not None and self._untried:
            self._cache[self._key] = self._untried[0]
            journal.count(journal.kernels, self._launch.kernel, first=1)


def _reset_arguments(launch: Launch, config: Any) -> None:
    """A tuning ends by zeroing the `reset_to_zero` arguments. The first launch must not depend on who tuned."""
    launch.tuner.pre_hook({**launch.arguments, **config.all_kwargs()}, reset_only=True)


def _record(launch: Launch, config: Any) -> None:
    if path := options.current.record:
        values = identify(config, launch.tuner.configs)
        try:
            record.add(path, Pin(launch.kernel, values, tuple(launch.key.items()), launch.dtypes, launch.device))
        except (OSError, AutopatchError) as error:  # a full disk should not end a training run
            problems.suspect(f"could not record a pin in {path}: {error}", topic="record")


class _CacheOrChooser:
    def __get__(self, tuner: Any, owner: type | None = None) -> Any:
        if tuner is None:
            return self
        if (chooser := getattr(state_of(tuner).thread, "chooser", None)) is not None:
            return chooser
        try:
            return vars(tuner)["cache"]
        except KeyError:
            raise AttributeError("cache") from None

    def __set__(self, tuner: Any, cache: Any) -> None:
        if not isinstance(cache, Chooser):
            vars(tuner)["cache"] = cache
            state_of(tuner).thread.chooser = None


def apply(triton: Any, edits: Edits) -> None:
    tuner_class = triton.runtime.autotuner.Autotuner
    run = expect_function(tuner_class, "run")
    expect_function(tuner_class, "prune_configs", "self", "kwargs")
    expect(triton.Config, "all_kwargs")
    decorate = triton.runtime.autotuner.autotune([], [], do_bench=id)  # any do_bench, so as not to wake the driver
    sample = decorate(SimpleNamespace(fn=lambda: None, arg_names=[]))
    expect(sample, "cache", "base_fn", "keys", "arg_names", "pre_hook")
    errors = triton.runtime.errors
    cannot_run = (errors.OutOfResources, errors.PTXASError, triton.compiler.errors.CompileTimeAssertionFailure)
    edits.set(tuner_class, "cache", _CacheOrChooser())

    @edits.replacing(tuner_class, "run")
    @never_compiled
    def run_with_chooser(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not edits.active or "cache" not in vars(self):
            return run(self, *args, **kwargs)
        thread = state_of(self).thread
        outer, chooser = getattr(thread, "chooser", None), Chooser(self, args, kwargs)
        thread.chooser = chooser
        try:
            while True:
                try:
                    result = run(self, *args, **kwargs)
                except cannot_run:  # these come before the kernel starts
                    if not chooser.try_next():
                        raise
                else:
                    chooser.confirm()
                    return result
        finally:
            thread.chooser = outer
