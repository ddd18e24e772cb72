"""Patch `settings-compile`: a worker's limits go with the function, and one compile sees one set of values."""

from __future__ import annotations

from typing import Any

from ..edits import Edits, expect, expect_function
from ..own_frames import part_of_convert_frame
from . import context
from .context import Value
from .discovery import require_per_context_settings
from .environment import LIMITS


def _require_store() -> None:
    from torch.utils import _config_module

    require_per_context_settings(_config_module)


def apply_to_dynamo(convert_frame: Any, edits: Edits) -> None:
    _require_store()
    expect(convert_frame, "CatchErrorsWrapper", "config")
    callback = convert_frame.CatchErrorsWrapper  # built by torch.compile, and called for every frame compile
    init = expect_function(callback, "__init__", "self")
    call = expect_function(callback, "__call__", "self", "frame")
    settings = {key: convert_frame.config._config[key].user_override for key in LIMITS}

    @edits.replacing(callback, "__init__")
    def init_with_limits(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        view = context.current.get()
        carried = {
            key: (values[setting].value, values[setting].origin)
            for scope, values in reversed(view.layers)
            for key, setting in settings.items()
            if scope is context.FOREVER and setting in values
        }
        if carried:
            self._autopatch_limits = carried  # plain data, since compiled modules are pickled

    @edits.replacing(callback, "__call__")
    @part_of_convert_frame
    def call_with_frozen_settings(self: Any, *args: Any, **kwargs: Any) -> Any:
        limits = vars(self).get("_autopatch_limits", {})
        carried = {settings[key]: Value(value, "function", origin) for key, (value, origin) in limits.items()}
        with context.compiling(carried):
            return call(self, *args, **kwargs)


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    """Lazy backward compiles and AOTInductor reach inductor without passing dynamo."""
    _require_store()
    compile_inner = expect_function(compile_fx, "_compile_fx_inner")

    @edits.replacing(compile_fx, "_compile_fx_inner")
    def compile_with_frozen_settings(*args: Any, **kwargs: Any) -> Any:
        with context.compiling({}):
            return compile_inner(*args, **kwargs)
