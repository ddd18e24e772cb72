"""Says in words how a kernel's new specialization differs from the nearest one that it has been compiled for."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from autopatch.core import recording
from autopatch.patches.triton.describe import for_report, plain

_MOST_REMEMBERED = 64
_earlier: dict[int, deque[Specialization]] = {}  # by id of the JITFunction, whose hash is that of its source


class _Argument(NamedTuple):
    """Those facts about an argument that the compiled code depends on."""

    kind: str  # "constexpr", "option", "integer", "pointer" or "other"
    text: str  # a value or a type
    is_multiple_of_16: bool = False


Specialization = dict[str, _Argument]
_ONE = _Argument("integer", "1")


class Change(NamedTuple):
    kind: str  # "constexpr", "option", "integer", "alignment" or "dtype"
    argument: str
    words: str


@recording.guard
def remember(jit: Any, signature: Any, device: Any, constexprs: Any, options: Any, attrs: Any) -> Specialization:
    new = {
        name: _describe(parameter, signature[name], constexprs.get((place,)), attrs.get((place,)))
        for place, (name, parameter) in enumerate(zip(signature, jit.params, strict=False))
    }
    new |= {f"option {name}": _Argument("option", _text(value)) for name, value in vars(options).items()}
    new["the device"] = _Argument("option", str(device))
    if id(jit) not in _earlier:
        weakref.finalize(jit, _earlier.pop, id(jit), None)
    _earlier.setdefault(id(jit), deque(maxlen=_MOST_REMEMBERED)).appendleft(new)
    return new


def since_nearest(jit: Any, new: Specialization) -> list[Change]:
    """The list is empty for the kernel's first compile."""
    return min((list(_changes(old, new)) for old in _earlier[id(jit)].copy() if old != new), key=len, default=[])


def _describe(parameter: Any, triton_type: Any, constant: Any, attributes: Any) -> _Argument:
    if parameter.is_constexpr:
        return _Argument("constexpr", _text(for_report(constant)))
    if triton_type == "constexpr":  # Triton has made it one by itself
        return _ONE if constant == 1 else _Argument("other", _text(for_report(constant)))
    text = str(triton_type)
    kind = "pointer" if text.startswith("*") else "integer" if text.startswith(("i", "u")) else "other"
    return _Argument(kind, text, any(name == "tt.divisibility" for name, *_ in attributes or ()))


def _text(value: Any) -> str:
    return repr(plain(value))[:80]


def _changes(earlier: Specialization, new: Specialization) -> Iterator[Change]:
    for name, now in new.items():
        old = earlier.get(name, now)
        if old == now:
            continue
        if now.kind in ("constexpr", "option"):
            subject = f"constexpr {name}" if now.kind == "constexpr" else name
            yield Change(now.kind, name.removeprefix("option "), f"{subject} changed from {old.text} to {now.text}")
        elif _ONE in (old, now) and old.kind == now.kind:
            yield Change("integer", name, f"{name} is {_now(now == _ONE)} 1")
        elif old.text != now.text:
            yield Change("dtype", name, f"the dtype of {name} changed from {old.text} to {now.text}")
        elif now.kind == "pointer":
            yield Change("alignment", name, f"{name} is {_now(now.is_multiple_of_16)} aligned to 16 bytes")
        else:
            yield Change("integer", name, f"{name} is {_now(now.is_multiple_of_16)} a multiple of 16")


def _now(is_so: bool) -> str:
    return "now" if is_so else "no longer"
