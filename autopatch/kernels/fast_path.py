"""Patch `autotune-fast-path`: a launch whose config is known takes no lock and does less work than stock.

It has to find the key that `Autotuner.run` would make, so it applies only to versions that we tested.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from types import FunctionType
from typing import Any, TypeVar

from ..edits import Edits, Untested, expect_tested
from ..own_frames import never_compiled
from .state import by_tuner_id, state_of

T = TypeVar("T")

TESTED = ("3.4", "3.5", "3.6", "3.7", "3.8", "3.9")
_MOST_REMEMBERED = 256
_NO_DTYPE = object()
_DTYPE, _OR_NONE = repeat("dtype"), repeat(_NO_DTYPE)  # arguments of getattr, for `map`


class _Plan:
    """What one tuner's launches have in common. Users may change the tuner at any time, so each use checks it."""

    def __init__(self, tuner: Any) -> None:
        self.keys, self.arg_names = _snapshot(tuner.keys), _snapshot(tuner.arg_names)
        self.layouts: dict[tuple[Any, ...], tuple[Any, tuple[str, ...]]] = {}
        self.options: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def lay_out(self, call: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
        """The two halves of a key: a function that picks the key's values from all values, and the dtypes' names.

        `call` is the count of positional arguments, the keywords, and then each value's dtype.
        """
        count, dtypes = call[0], call[1 + len(kwargs) :]
        place = dict(zip(self.arg_names, range(count), strict=False))
        place.update((name, count + index) for index, name in enumerate(kwargs) if name in self.arg_names)
        places = [place[name] for name in self.keys if name in place]
        if len(places) > 1:
            pick: Any = itemgetter(*places)
        else:  # only a slice gives a tuple of one or none
            pick = itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
        layout = pick, tuple(str(dtypes[index]) for index in place.values() if dtypes[index] is not _NO_DTYPE)
        with suppress(TypeError):  # a dtype that cannot be hashed
            _remember(self.layouts, call, layout)
        return layout

    def note_options(self, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """`all_kwargs()` is slow, and comparing the config with a snapshot is not."""
        snapshot = {**vars(config), "kwargs": dict(config.kwargs)}
        return _remember(self.options, id(config), (snapshot, config.all_kwargs()))


def _snapshot(names: Any) -> Any:
    return names.copy() if hasattr(names, "copy") else names


def _remember(memory: dict[Any, T], key: Any, value: T) -> T:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


def apply(triton: Any, edits: Edits) -> None:
    expect_tested("Triton", triton.__version__, TESTED)
    autotuner = triton.runtime.autotuner
    tuner_class, config_class = autotuner.Autotuner, autotuner.Config
    locked_run = vars(tuner_class)["run"]
    _require_stock_beneath(locked_run, autotuner)
    stock_all_kwargs = config_class.all_kwargs

    # One long function on purpose: each call of a helper would cost a tenth of what it saves.
    @edits.replacing(tuner_class, "run")
    @never_compiled
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not edits.active:
            return locked_run(self, *args, **kwargs)
        state = by_tuner_id.get(id(self)) or state_of(self)
        plan = state.plan
        if plan is None or plan.keys != self.keys or plan.arg_names != self.arg_names:
            plan = state.plan = _Plan(self)
        attributes, configs = self.__dict__, self.configs
        if len(configs) > 1:
            values = (*args, *kwargs.values())
            call = (len(args), *kwargs, *map(getattr, values, _DTYPE, _OR_NONE))
            try:
                pick, dtype_names = plan.layouts[call]
            except (KeyError, TypeError):
                pick, dtype_names = plan.lay_out(call, kwargs)
            key, cache = pick(values) + dtype_names, attributes.get("cache", ())
            config = cache.get(key) if type(cache) is dict else cache[key] if key in cache else None  # noqa: SIM401
            if config is None:
                return locked_run(self, *args, **kwargs)
        else:
            config = configs[0]
        thread = state.thread
        thread.best_config = attributes["best_config"] = config
        thread.nargs = args
        try:
            if config.pre_hook is not None:
                config.pre_hook({**self.nargs, **kwargs, **config.all_kwargs()})
            if type(config).all_kwargs is stock_all_kwargs:
                known = plan.options.get(id(config))
                if known is None or known[0] != config.__dict__:
                    known = plan.note_options(config)
                return self.fn.run(*args, **kwargs, **known[1])
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        finally:
            thread.nargs = None


def _require_stock_beneath(function: Any, autotuner: Any) -> None:
    """A warm launch skips everything beneath us, which is right only for wrappers that do nothing but lock."""
    while type(function) is FunctionType:
        home = function.__globals__.get("__name__", "")
        if home == autotuner.__name__ and function.__code__.co_name == "run":
            return
        if not (home.startswith("autopatch.") or (home.startswith("fla.") and hasattr(function, "serialized"))):
            break
        function = function.__wrapped__  # type: ignore[attr-defined]
    raise Untested("another library wrapped Autotuner.run first, and warm launches would skip its wrapper")
