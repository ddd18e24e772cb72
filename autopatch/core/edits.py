"""The tools of a patch: change upstream, and remember how to change it back."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from .locks import Lock
from .shapes import expect, expect_parameters_of
from .steps import StepFunction, make_wrapper

_ABSENT = object()
_lock = Lock()


class Edits:
    """Every change that one patch has made."""

    def __init__(self) -> None:
        self.is_on = True
        self.changed: list[tuple[Any, str]] = []  # each attribute's owner and name
        self.groundwork: list[Edits] = []
        self.bypassed = ""  # how another library gets round the patch
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.is_on = False
        self.changed.clear()
        self.groundwork.clear()
        self.bypassed = ""
        while self._undo:
            self._undo.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module or class."""
        self.on_undo(partial(_take_out, owner, name, value, vars(owner).get(name, _ABSENT)))
        self.changed.append((owner, name))
        setattr(owner, name, value)

    def add(self, functions: list[Any], function: object) -> None:
        """Add the patch's function to a list that a wrapper of ours goes through."""
        functions.append(function)
        self.on_undo(partial(functions.remove, function))

    def wrap(self, owner: Any, path: str, step: StepFunction, *, stays_outermost: bool = False) -> Any:
        """Add a step to the function's one wrapper, and return that wrapper. A later step runs around earlier ones."""
        expect_parameters_of(step, owner, path)
        owner, name = _resolve(owner, path)
        wrapper = _wrappers.get((id(owner), name)) or _Wrapper(owner, name)
        wrapper.steps.insert(0 if stays_outermost else len(wrapper.outermost), step)
        if stays_outermost:
            self.add(wrapper.outermost, step)
        self.on_undo(partial(wrapper.remove, step))
        self.changed.append((owner, name))
        return wrapper.function

    def replacing(self, owner: Any, path: str) -> Callable[[Any], Any]:
        """A decorator that makes a plain function the one wrapper of a function on a warm path.

        The function calls its own `__wrapped__`. It must only pass the call on once `is_on` is false,
        because we cannot take it out from beneath another library's wrapper.
        """

        def replace(function: Any) -> Any:
            expect_parameters_of(function, owner, path)
            self._put_in_place(*_resolve(owner, path), function)
            return function

        return replace

    def _put_in_place(self, owner: Any, name: str, function: Any) -> None:
        """Make the function look like the one that it replaces: to `inspect`, to `pickle` and to dynamo."""
        found = inspect.getattr_static(owner, name)
        upstream = _function_in(found)
        update_wrapper(function, upstream)
        for attribute in ("cache_clear", "cache_info", "cache_parameters"):  # of `functools.cache`
            if hasattr(upstream, attribute):
                setattr(function, attribute, getattr(upstream, attribute))
        # Pickle finds a function by its module and name.
        function.__module__ = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
        function.__qualname__ = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
        self.set(owner, name, function if found is upstream else type(found)(function))
        if isinstance(owner, ModuleType) and getattr(upstream, "__module__", None) == owner.__name__:
            _update_imports(owner, name, upstream, function)
            self.on_undo(partial(_update_imports, owner, name, function, upstream))
        _copy_dynamos_rule(upstream, function)
        self.on_undo(partial(_copy_dynamos_rule, function, upstream))

    @_lock.guard
    def share(self, install: Callable[..., object], *targets: Any) -> None:
        """Use wrappers that several patches need. The first patch calls `install`, and the last to end undoes it."""
        key = (install, *map(id, targets))
        is_first = key not in _groundwork
        groundwork, users = _groundwork.setdefault(key, (Edits(), set()))
        if self not in users:
            users.add(self)
            self.groundwork.append(groundwork)
            self.on_undo(partial(_stop_sharing, key, self))
        if is_first:
            install(*targets, groundwork)

    def share_later(self, install: Callable[..., object], *targets: Any) -> Callable[[], None]:
        """Return a function that shares wrappers which most programs never need.

        We try them out now. So a change in upstream declines the patch here, and does not fail the user's call.
        """
        trial = Edits()
        try:
            trial.share(install, *targets)
        finally:
            trial.undo()
        key = (install, *map(id, targets))

        def share() -> None:
            if self.is_on and (key not in _groundwork or self not in _groundwork[key][1]):
                self.share(install, *targets)

        return share


class _Wrapper:
    """Our wrapper of one upstream function. It stays in place as long as it has a step."""

    def __init__(self, owner: Any, name: str) -> None:
        self.key = id(owner), name
        self.steps: list[StepFunction] = []
        self.outermost: list[StepFunction] = []
        self.function = make_wrapper(_function_in(inspect.getattr_static(owner, name)), self.steps)
        # With code of its own, it has upstream's name in a traceback, and dynamo can tell it from other wrappers.
        self.function.__code__ = self.function.__code__.replace(co_name=name)
        self.edits = Edits()
        self.edits._put_in_place(owner, name, self.function)
        _wrappers[self.key] = self

    def remove(self, step: StepFunction) -> None:
        self.steps.remove(step)
        if not self.steps:
            del _wrappers[self.key]
            self.edits.undo()


_wrappers: dict[tuple[int, str], _Wrapper] = {}
_groundwork: dict[tuple[Any, ...], tuple[Edits, set[Edits]]] = {}


def _stop_sharing(key: tuple[Any, ...], user: Edits) -> None:
    groundwork, users = _groundwork[key]
    users.remove(user)
    if not users:
        del _groundwork[key]
        groundwork.undo()


def _resolve(owner: Any, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return expect(owner, parent) if parent else owner, name


def _function_in(attribute: Any) -> Any:
    return attribute.__func__ if type(attribute) in (staticmethod, classmethod) else attribute


def _take_out(owner: Any, name: str, value: Any, before: Any) -> None:
    if vars(owner).get(name, _ABSENT) is not value:  # another library has put its own wrapper around ours
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _update_imports(home: ModuleType, name: str, old: Any, new: Any) -> None:
    """Change the function in each module of its library that has imported it by name."""
    library = home.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(library) and issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
            if namespace.get(name) is old:
                namespace[name] = new


def _copy_dynamos_rule(known: Any, new: Any) -> None:
    """Dynamo knows some functions by identity, in a map that it makes once."""
    get_rules: Any = getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_torch_obj_rule_map", None)
    if hasattr(get_rules, "cache_info") and get_rules.cache_info().currsize and known in get_rules():
        get_rules()[new] = get_rules()[known]
