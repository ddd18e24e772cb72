"""Finds the value behind a guard's source, such as `L['self'].cache[0]`, without running any code of the user's."""

from __future__ import annotations

import ast
import copy
import inspect
import math
import sys
from collections import OrderedDict
from functools import lru_cache
from types import CodeType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

_TENSOR_METHODS = ("size", "stride", "storage_offset")
_CONTAINERS = (dict, list, tuple)
_ARITHMETIC = {"__builtins__": {"abs": abs, "max": max, "min": min, "int": int, "float": float}, "math": math}


class Unknown(Exception):
    """We could find the value only by running the user's code, such as a property."""


def evaluate(source: str, names: dict[str, Any]) -> Any:
    """Raise LookupError if a key or an index is missing."""
    return _value_of(_parse(source), names)


def is_module(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].nn.Module)  # isinstance could run the user's code


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def is_plain_container(value: Any) -> bool:
    return type(value) in (*_CONTAINERS, OrderedDict)


@lru_cache(maxsize=4096)
def _parse(source: str) -> ast.expr:
    try:
        return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise Unknown from None


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Subscript(value=container, slice=ast.Constant(value=key)):
            return _item(_value_of(container, names), key)
        case ast.Attribute(value=owner, attr=name):
            return attribute(_value_of(owner, names), name)
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[]) if name in _TENSOR_METHODS:
            if is_plain_tensor(tensor := _value_of(owner, names)):
                return getattr(tensor, name)()
        case ast.Call(func=ast.Name(id="list"), args=[ast.Call(func=ast.Attribute(attr="keys"), args=[mapping])]):
            if is_plain_container(found := _value_of(mapping, names)):
                return list(found)
    raise Unknown


def _item(container: Any, key: Any) -> Any:
    """A subclass that keeps its base's `__getitem__` will do, as a named tuple does."""
    for kind in (*_CONTAINERS, sys.modules["torch"].Size):
        if inspect.getattr_static(type(container), "__getitem__", None) is vars(kind)["__getitem__"]:
            if kind is dict and not dict.__contains__(container, key):  # or `__missing__` would run
                raise KeyError(key)
            return kind.__getitem__(container, key)
    raise Unknown


def attribute(owner: Any, name: str) -> Any:
    try:
        found = inspect.getattr_static(owner, name)
    except AttributeError:
        raise Unknown from None
    if type(found) in (MemberDescriptorType, GetSetDescriptorType) and issubclass(type(owner), found.__objclass__):
        try:
            return found.__get__(owner)  # a slot, or an attribute that is written in C
        except (AttributeError, ValueError, RuntimeError):
            raise Unknown from None
    if inspect.getattr_static(type(found), "__get__", None) is not None:
        raise Unknown
    return found


def check_shapes(condition: str, names: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Evaluate a guard on symbolic shapes, such as `2 <= L['x'].size()[0]`. Also return the numbers that it reads."""
    code, sources = _with_sources_named(condition)
    numbers = {source: evaluate(source, names) for source in sources}
    if not all(type(number) in (int, float, bool) for number in numbers.values()):
        raise Unknown
    try:
        return bool(eval(code, _ARITHMETIC, {f"_{at}": numbers[source] for at, source in enumerate(sources)})), numbers
    except (NameError, ArithmeticError, TypeError, ValueError):
        raise Unknown from None


@lru_cache(maxsize=1024)
def _with_sources_named(condition: str) -> tuple[CodeType, list[str]]:
    """Put a plain name in the place of each source, so that only arithmetic is left."""
    sources: list[str] = []

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_access = isinstance(node, ast.Subscript | ast.Attribute | ast.Call)
            if is_access and ast.unparse(node).startswith(("L[", "G[")):
                sources.append(ast.unparse(node))
                return ast.Name(f"_{len(sources) - 1}", ast.Load())
            return self.generic_visit(node)

    tree = Renamer().visit(ast.Expression(copy.deepcopy(_parse(condition))))
    return compile(ast.fix_missing_locations(tree), "<guard>", "eval"), sources
