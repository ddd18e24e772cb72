"""What one context sees of the settings, and how much of it passes to a thread, a pool task or a compile.

The state is a single ContextVar that holds an immutable View. So passing it on costs the same for any
number of keys, needs no lock, and moves none of the application's own ContextVars.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from ..core import scopes

FROZEN = "frozen"  # the fact of a compile that holds the process-wide values as they were at its start
Kind = Literal["assigned", "patch", "torch", "function"]


class Value(NamedTuple):
    value: Any
    kind: Kind
    origin: str
    covered: Any = None  # what the context read before it overrode the setting


Values = dict[Any, Value]  # by Setting


class Scope:
    """How long some values last. Closing it ends them in every context that they have reached."""

    __slots__ = ("block", "open")

    def __init__(self, block: object = None) -> None:
        self.open = True
        self.block = block  # the `config.patch`, if it is one


Layer = tuple[Scope, Values]
Layers = tuple[Layer, ...]  # the first match wins
FOREVER = Scope()
FEW_LAYERS = 8  # not worth pruning


class Hold(Scope):
    """While a pool task or a compile runs, it keeps the layers it began with, even if their scopes close."""

    __slots__ = ("layers", "shared")

    def __init__(self, layers: Layers, shared: Values | None) -> None:
        self.open, self.block = True, None
        self.layers = layers
        self.shared = shared  # in a compile, its FROZEN values

    def keeps(self, scope: Scope) -> bool:
        return any(held is scope for held, _ in self.layers)

    def close(self) -> None:
        self.open, self.layers, self.shared = False, (), None


NO_HOLD = Hold((), None)


class View:
    __slots__ = ("hold", "inherited", "layers", "own")

    def __init__(self, own: Layers, inherited: Layers, hold: Hold) -> None:
        self.own, self.inherited, self.hold = own, inherited, hold
        self.layers = own + inherited

    def visible(self, layers: Layers) -> Layers:
        for scope, _ in layers:
            if not scope.open:
                return tuple(layer for layer in layers if layer[0].open or self.hold.keeps(layer[0]))
        return layers


EMPTY = View((), (), NO_HOLD)
current: ContextVar[View] = ContextVar("autopatch.settings", default=EMPTY)
shared: Values = {}  # the main thread's assignments


def show(own: Layers, inherited: Layers, hold: Hold) -> None:
    # Falling back to EMPTY keeps a context on the fast paths once its last patch has ended.
    current.set(View(own, inherited, hold) if own or inherited or hold is not NO_HOLD else EMPTY)


def open_block(block: object, values: Values) -> Scope:
    view, scope = current.get(), Scope(block)
    current.set(View(((scope, values), *view.own), view.inherited, view.hold))
    return scope


def close_block(scope: Scope) -> None:
    scope.open, scope.block = False, None
    view = current.get()
    show(view.visible(tuple(layer for layer in view.own if layer[0] is not scope)), view.inherited, view.hold)


def for_thread(view: View) -> View:
    """What a thread started from `view` begins with."""
    if len(layers := view.visible(view.layers)) > FEW_LAYERS:
        layers = pruned(layers, held=False)
    return View((), layers, view.hold if view.hold.open else NO_HOLD)


def pruned(layers: Layers, *, held: bool) -> Layers:
    """So that a chain of threads or tasks does not grow: drop each value under another that lasts at least as long.

    If all layers are `held`, as by a pool task, that is true of any value above one whose scope has closed.
    """
    kept: list[Layer] = []
    above: dict[Scope | None, set[Any]] = {None: set(), FOREVER: set()}  # the settings in any scope, and in each
    for scope, values in layers:
        hidden = above[None] if held and not scope.open else above[FOREVER] | above.setdefault(scope, set())
        if showing := {setting: value for setting, value in values.items() if setting not in hidden}:
            kept.append((scope, showing))
        for lasting in (None, scope):
            above.setdefault(lasting, set()).update(values)
    return tuple(kept)


def run_task(layers: Layers, frozen: Values | None, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a pool task with its submitter's values. What the task assigns stays with the worker."""
    worker, hold = current.get(), Hold(layers, frozen)
    token = current.set(view := View(worker.own, layers, hold))
    try:
        return task(*args, **kwargs)
    finally:
        hold.close()
        if current.get() is view:
            current.reset(token)
        else:
            show(current.get().own, worker.inherited, worker.hold)
        del task, args, kwargs  # or a stored exception's traceback would keep them alive


def run_compile(carried: Values, compile_it: Callable[[], Any]) -> Any:
    """Freeze what this context sees. `carried` ranks below the main thread's assignments."""
    before = current.get()
    hold = Hold(before.visible(before.layers), {**carried, **scopes.scope_value(FROZEN, shared)})
    try:
        current.set(View(before.own, before.inherited, hold))
        return scopes.Scope({FROZEN: hold.shared}).run(compile_it)
    finally:
        hold.close()
        after = current.get()
        show(before.visible(after.own), after.inherited, before.hold)
