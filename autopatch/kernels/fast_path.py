"""Patch `autotune-fast-path`: a launch whose config is known takes no lock and does less work than stock.

It has to find the key that `Autotuner.run` would make, so it applies only to versions that we tested.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, TypeVar

from ..edits import Edits, Untested, expect_tested
from ..own_frames import never_compiled
from .state import by_tuner_id, state_of

T = TypeVar("T")

TESTED = ("3.4", "3.5", "3.6", "3.7", "3.8", "3.9")
_MOST_REMEMBERED = 256
_NO_DTYPE = object()
_dtype_names: dict[int, str] = {}  # by id: torch's dtypes live as long as the process


class _Plan:
    """What one tuner's launches have in common. Users may change the tuner at any time, so each use checks it."""

    def __init__(self, tuner: Any) -> None:
        self.keys, self.arg_names = _snapshot(tuner.keys), _snapshot(tuner.arg_names)
        self.layouts: dict[tuple[Any, ...], tuple[list[int], list[int] | None]] = {}
        self.options: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def lay_out(self, call: tuple[Any, ...]) -> tuple[list[int], list[int] | None]:
        """For a count of positional arguments and some keywords: where the key values are, and the kernel's arguments.

        The second is None if it is simply all of them.
        """
        count, *keywords = call
        place = dict(zip(self.arg_names, range(count), strict=False))
        place.update((name, count + index) for index, name in enumerate(keywords) if name in self.arg_names)
        arguments = list(place.values())
        everything = arguments == list(range(count + len(keywords)))
        layout = [place[name] for name in self.keys if name in place], None if everything else arguments
        return _remember(self.layouts, call, layout)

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


def _dtype_name(dtype: Any) -> str:
    name = str(dtype)
    if (type(dtype).__module__, type(dtype).__name__) == ("torch", "dtype"):
        _dtype_names[id(dtype)] = name
    return name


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
            call, values = (len(args), *kwargs), (*args, *kwargs.values())
            key_places, argument_places = plan.layouts.get(call) or plan.lay_out(call)
            parts = []
            for place in key_places:
                parts.append(values[place])
            for value in values if argument_places is None else map(values.__getitem__, argument_places):
                dtype = getattr(value, "dtype", _NO_DTYPE)
                if dtype is not _NO_DTYPE:
                    parts.append(_dtype_names.get(id(dtype)) or _dtype_name(dtype))
            key, cache = tuple(parts), attributes.get("cache", ())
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
