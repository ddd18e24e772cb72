"""Names a frame, and the call of a compiled function that it is part of, as their user knows them."""

from __future__ import annotations

import inspect
import sys
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from autopatch.core import events

from .sources import is_module, is_plain_container, is_plain_tensor

# Usual names in a decorator's closure.
_WRAPPED = ("fn", "func", "function", "f", "forward", "module", "model")
_MOST_ITEMS = 4  # of a list or dict among the arguments
_MOST_WRAPPERS = 20


class Function(NamedTuple):
    name: str
    label: str = ""  # the class of its module, or the function behind a decorator
    module: int = 0  # the id of the module whose method it is
    is_behind_wrapper: bool = False  # dynamo compiles a library's wrapper, which other models share


def describe(code: CodeType, variables: dict[str, Any]) -> Function:
    """A decorator's `wrapper` tells a user nothing, so look for the module or function behind it."""
    first = variables.get(code.co_varnames[0]) if code.co_varnames else None
    if type(first) is tuple and first and not code.co_argcount:  # *args
        first = first[0]
    wrapped = [variables.get(name) for name in _WRAPPED if name in code.co_freevars]
    functions = [value for value in wrapped if type(value) is FunctionType]
    is_method = code.co_varnames[:1] == ("self",) or functions
    for value in (first if is_method else None, *wrapped):
        module = value.__self__ if type(value) is MethodType else value
        if is_module(module):
            is_wrapper = bool(wrapped and code.co_flags & inspect.CO_VARARGS)
            own_code = _innermost(functions[0] if functions else _forward_of(module)) if is_wrapper else None
            return Function(events.function_name(own_code or code), type(module).__name__, id(module), is_wrapper)
    return Function(events.function_name(code), functions[0].__qualname__ if functions else "")


def _forward_of(module: Any) -> Any:
    return inspect.getattr_static(type(module), "forward")


def _innermost(function: Any) -> CodeType | None:
    for _ in range(_MOST_WRAPPERS):
        if type(function) is not FunctionType or "__wrapped__" not in vars(function):
            break
        function = vars(function)["__wrapped__"]
    return function.__code__ if type(function) is FunctionType else None


def compiled_call(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the wrapper that torch.compile has made. Its locals have `fn`, `args` and `kwargs`."""
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame


def compiled_function(fn: Any) -> tuple[Function, CodeType | None]:
    """Describe what the user gave to torch.compile. Also return the code that dynamo compiles first."""
    owner, function = (fn.__self__, fn.__func__) if type(fn) is MethodType else (None, fn)
    if type(function) is FunctionType and is_module(owner) and function.__name__.endswith("_call_impl"):
        function = _forward_of(owner)
    if type(function) is not FunctionType:
        return Function(f"a call of {type(fn).__name__}"), None
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: cell.cell_contents for name, cell in cells if name in _WRAPPED and not _is_empty(cell)}
    if owner is not None and code.co_varnames:
        variables[code.co_varnames[0]] = owner
    return describe(code, variables), code


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()  # comparing with an empty cell looks at no contents


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Give the shapes and the keywords. A number, a string or a dict's key may be the user's data."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        parts = [*map(_argument, args), *(f"{name}={_argument(value)}" for name, value in kwargs.items())]
    return f"({', '.join(parts)})"[:1000]


def _argument(value: Any, depth: int = 2) -> str:
    if is_plain_tensor(value) and not value.is_nested:
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if value is None or type(value) is bool:
        return str(value)
    if is_plain_container(value) and depth:
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        more = ["..."] * (len(value) > _MOST_ITEMS)
        return f"{type(value).__name__}({', '.join([*(_argument(item, depth - 1) for item in items), *more])})"
    return type(value).__name__
