"""Finds the compiled variant that is nearest to a call, and each of its guards that failed.

Dynamo names only each variant's first failed guard, and as text. So we walk the variant's tree of guards, and check
those that keep no state and run no code of the user's.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from autopatch.core.event_types import NUMBERS

from . import sources
from .sources import Unknown

_MOST = 200  # failed guards of one variant. Each layer of a model may have a few
_BY_IDENTITY = {"TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"}
_OF_CONTAINERS = {"LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS"}
_BY_VALUE = {int: "int", float: "float", str: "string", bytes: "string", bool: "argument"}
_TENSOR = re.compile(r"(?P<dtype>torch\.\w+), device=\w+, requires_grad=(?P<grad>\w+), size=\[(?P<size>[^]]*)")
_TENSORS_STRIDE = re.compile(r", stride=\[([^]]*)")


class Failure(NamedTuple):
    """docs/reports.md lists the kinds."""

    kind: str
    source: str
    text: str  # it may hold the user's strings, and it ends with torch's comment on the user's line
    value: Any = None


class Variant(NamedTuple):
    guards: Any
    locals: dict[str, Any]
    reason: str  # dynamo's text on its first failed guard


class Nearest(NamedTuple):
    failures: list[Failure]
    # Those of a variant that differs only in sizes and ints, if the nearest does not, as when a KV cache has grown.
    sizes: list[Failure]


def find_nearest(variants: list[Variant]) -> Nearest:
    """Of several variants with the fewest failed guards, take the one that ran last."""
    nearest: list[Failure] = []
    sizes: list[Failure] = []
    for variant in variants:
        with sys.modules["torch"]._C.DisableTorchFunction():
            failures = _of(variant, most=len(nearest) or _MOST, wants_sizes=not sizes)
        if not nearest or len(failures) < len(nearest):
            nearest = failures
        if len(nearest) == 1:
            return Nearest(nearest, [])
        if not sizes and _are_numbers(failures):
            sizes = failures
    return Nearest(nearest, [] if _are_numbers(nearest) else sizes)


def _are_numbers(failures: list[Failure]) -> bool:
    return all(failure.kind in NUMBERS for failure in failures)


def _of(variant: Variant, most: int, *, wants_sizes: bool) -> list[Failure]:
    """We stop early once this variant can be of no use."""
    first = re.sub(r"^[\w!]+(/\w+)+: ", "", variant.reason.partition("\nUser stack trace")[0].strip())
    found: list[Failure] = []
    if scope := getattr(variant.guards, "global_scope", None):  # or else an object that it guards has been freed
        root = variant.guards.root
        names = {"L": variant.locals, "G": scope["G"]}
        for failure in islice(chain(_below(root, "L", variant.locals, names), _of_shapes(root, names)), _MOST):
            found.append(failure)
            wants_sizes &= failure.kind in NUMBERS
            if len(found) >= most and not wants_sizes:
                break
    if first.startswith("GLOBAL_STATE changed:"):
        changed = first.partition(":")[2].split()
        is_mode = any(name.startswith(("grad_mode", "autocast")) for name in changed)
        kind = "mode" if is_mode else "threads" if "num_threads" in changed else "other"
        return [Failure(kind, "", first), *(failure for failure in found if not (is_mode and failure.kind == "mode"))]
    # If dynamo's guard is none of these, it is one that we could not check.
    if any(one.source and _plain(one.source) in _plain(first.partition("  #")[0]) for one in found):
        return found
    is_dicts_size = re.fullmatch(r"len\(.*\) != \d+", first)  # its manager checks that, and has no guard for it
    return [Failure("argument" if is_dicts_size else "other", "", first), *found]


def _plain(text: str) -> str:
    """Write a local variable as dynamo does in its messages."""
    return re.sub(r"\bL\['(\w+)'\]", r"\1", text)


def _below(manager: Any, source: str, value: Any, names: dict[str, Any]) -> Iterator[Failure]:
    children = list(manager.get_child_managers())
    if hasattr(manager, "get_key_value_managers"):
        children += [child for pair in manager.get_key_value_managers().values() for child in pair if child]
    for child in children:
        own_source = child.get_source()
        # Most sources extend their parent's, whose value we have.
        is_extension = own_source.startswith((f"{source}.", f"{source}["))
        try:
            own_value = sources.evaluate(
                "_" + own_source[len(source) :] if is_extension else own_source, names | {"_": value}
            )
        except Unknown:
            continue
        except LookupError:
            yield Failure("argument", own_source, f"{_plain(own_source)} is missing")
            continue
        failure = next(filter(None, (_check(guard, own_source, own_value) for guard in child.get_leaf_guards())), None)
        if failure is not None:
            yield failure
        if failure is None or sources.is_plain_container(own_value):
            yield from _below(child, own_source, own_value, names)


def _check(guard: Any, source: str, value: Any) -> Failure | None:
    name = type(guard).__name__
    if name == "TENSOR_MATCH" and (sources.is_plain_tensor(value) or value is None):
        return None if guard(value) else _of_tensor(guard.verbose_code_parts()[0], source, value)
    if name in _BY_IDENTITY:
        kind = "model" if sources.is_module(value) else "argument"
        if name == "ID_MATCH" and kind == "argument" and type(value) not in (bool, type(None)):
            kind = "other"  # such as a new function at each call, which no warm-up can cover
    elif name in _OF_CONTAINERS and sources.is_plain_container(value):
        kind = "argument"
    elif name == "EQUALS_MATCH" and type(value) in _BY_VALUE:
        kind = "argument" if source.startswith("list(") else _BY_VALUE[type(value)]  # the former is a dict's key
    else:
        return None
    if guard(value):
        return None
    condition, comment = _split(guard.verbose_code_parts()[0])
    if name in ("TYPE_MATCH", "ID_MATCH") and condition.startswith("___check"):  # torch's text has only an address
        what = "type" if name == "TYPE_MATCH" else "object"
        condition = f"{source} has changed to another {what}: {type(value).__name__}"
    actual = f", actual {value}" if type(value) in (int, float, bool) else ""
    return Failure(kind, source, _plain(condition) + actual + comment, value)


def _split(guard: str) -> tuple[str, str]:
    """Split off torch's comment. It follows two spaces, which a string literal of the guard may have too."""
    condition = re.match(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?!\s+# ).)*""", guard, re.DOTALL)[0]  # type: ignore[index]
    comment = guard[len(condition) :].strip().partition(" (HINT: ")[0]
    return condition.rstrip(), f"  {comment}" if comment else ""


def _of_tensor(guard: str, source: str, tensor: Any) -> Failure:
    condition, comment = _split(guard)
    kind, text = ("argument", "type mismatch") if tensor is None else _tensor_mismatch(condition, tensor)
    return Failure(kind, source, f"tensor '{_plain(source)}' {text}{comment}", tensor)


def _tensor_mismatch(condition: str, tensor: Any) -> tuple[str, str]:
    *_, expected = _TENSOR.finditer(condition)
    sizes = _numbers(expected["size"])
    if expected["dtype"] != str(tensor.dtype):
        return "argument", f"dtype mismatch. expected {expected['dtype']}, actual {tensor.dtype}"
    if len(sizes) != tensor.dim():
        return "argument", f"rank mismatch. expected {len(sizes)}, actual {tensor.dim()}"
    if differing := _differences(sizes, tensor.size()):
        # torch compiles separately for the sizes 0 and 1, even where a size is dynamic.
        is_small = any(min(old, new) < 2 for _, old, new in differing)
        return "size 1" if is_small else "size", "size mismatch at index {}. expected {}, actual {}".format(
            *differing[0]
        )
    if expected["grad"] != str(tensor.requires_grad):
        return "argument", f"requires_grad mismatch. expected requires_grad={expected['grad']}"
    strides = _numbers(_TENSORS_STRIDE.findall(condition)[-1])
    if tensor.layout is sys.modules["torch"].strided and (differing := _differences(strides, tensor.stride())):
        return "argument", "stride mismatch at index {}. expected {}, actual {}".format(*differing[0])
    was_inference = "ADInplaceOrView" not in condition
    is_inference = tensor.is_inference() or sys.modules["torch"].is_inference_mode_enabled()
    if was_inference != is_inference:
        return "mode", "dispatch key set mismatch. inference mode differs"
    return "argument", "dispatch key set mismatch. its class or device differs"


def _numbers(text: str) -> list[int | None]:
    return [int(word) if word.isdecimal() else None for word in text.replace(",", " ").split()]


def _differences(expected: list[int | None], actual: tuple[int, ...]) -> list[tuple[int, int, int]]:
    pairs = enumerate(zip(expected, actual, strict=False))
    return [(index, old, new) for index, (old, new) in pairs if old is not None and old != new]


def _of_shapes(root: Any, names: dict[str, Any]) -> Iterator[Failure]:
    parts = (part for guard in root.get_epilogue_lambda_guards() for part in guard.verbose_code_parts())
    for condition, comment in dict(map(_split, parts)).items():
        try:
            holds, numbers = sources.check_shapes(condition, names)
        except Unknown:
            continue
        except LookupError:
            yield Failure("argument", "", _plain(condition) + comment)
            continue
        if not holds and numbers:
            source, number = next(iter(numbers.items()))
            actual = ", actual " + " and ".join(map(str, numbers.values()))
            kind = "float" if type(number) is float else "shape condition"
            yield Failure(kind, source, _plain(condition) + actual + comment, number)
