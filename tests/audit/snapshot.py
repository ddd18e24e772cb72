"""Runs in a new interpreter, with autopatch or without. It uses nothing of ours, so no patch can escape it."""

import copy
import inspect
import json
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType

LIBRARIES = {"torch", "triton", "joblib", *sys.stdlib_module_names}


def use_everything(modules):
    """Some wrappers come only with a second thread, a stance or a first compile."""
    import torch

    def in_a_block():
        for stance in ("fail_on_recompile", "eager_on_recompile"):
            with torch.compiler.set_stance(stance):
                pass

    for name in ("torch._dynamo", *modules):
        with suppress(ImportError):
            import_module(name)
    pool = ThreadPoolExecutor(1)
    pool.submit(in_a_block).result()
    pool.submit(torch.compile(lambda x: x + 1, backend="aot_eager"), torch.ones(1)).result()


def names():
    """Each attribute of each loaded module, and of the classes that it defines."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in LIBRARIES and issubclass(type(module), ModuleType):
            own = dict(object.__getattribute__(module, "__dict__"))
            found |= {f"{module_name}:{name}": value for name, value in own.items()}
            classes = {name: value for name, value in own.items() if issubclass(type(value), type)}
            classes = {name: value for name, value in classes.items() if value.__module__ == module_name}
            if type(module) is not ModuleType:
                classes["__class__"] = type(module)
            for class_name, found_class in classes.items():
                attributes = {name: value for base in found_class.__mro__[-2::-1] for name, value in vars(base).items()}
                found |= {f"{module_name}:{class_name}.{name}": value for name, value in attributes.items()}
    return found


def unbound(value):
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def origin(value):
    """Where the value's code is written."""
    value = unbound(value)
    if type(value) is property:
        return origin(value.fget)
    if type(value) is FunctionType:
        return value.__code__.co_filename
    if type(value) is ModuleType:
        return f"module {vars(value).get('__file__')}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_ours(value):
    return "autopatch" in origin(value).removeprefix(sys.prefix)


def looks(value):
    """What programs, and dynamo, can tell about a value."""
    from torch._dynamo import trace_rules

    def layers(function):
        return is_ours(function) + layers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0

    function = unbound(value)
    checks = {
        "callable": lambda: callable(function),
        "binding": lambda: type(value).__name__ if value is not function else "",
        "name": lambda: function.__name__,
        "docstring": lambda: function.__doc__,
        "signature": lambda: [(one.name, one.kind.name) for one in inspect.signature(function).parameters.values()],
        "pickle": lambda: pickle.loads(pickle.dumps(function)) is function,
        "deepcopy": lambda: copy.deepcopy(function) is function,
        "trace rule": lambda: trace_rules.lookup(function).__name__,
        "one wrapper": lambda: layers(function) <= 1,
    }
    found = {}
    for aspect, check in checks.items():
        try:
            found[aspect] = check()
        except Exception:
            found[aspect] = "raises"
    return found


def main(modules):
    """Print where each name's code is from. Then read a list of names, and print how each looks."""
    warnings.simplefilter("ignore")
    use_everything(modules)
    found = names()
    print(json.dumps({name: [origin(value), id(unbound(value))] for name, value in found.items()}), flush=True)
    print(json.dumps({name: looks(found[name]) for name in json.loads(input()) if name in found}))
