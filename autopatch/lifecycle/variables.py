"""Reads the AUTOPATCH_* variables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from autopatch.core.errors import AutopatchError
from autopatch.core.log import did_you_mean
from autopatch.core.options import VARIABLES, Options, tidy, variable_for

from . import selection
from .catalog import NAMES
from .variable_values import parse_value


def parse(environ: Mapping[str, str] = os.environ) -> Options:
    values: dict[str, Any] = {}
    for field, variable in zip(Options._fields, VARIABLES, strict=True):
        if text := tidy(environ.get(variable, "")):
            try:
                values[field] = parse_value(field, text)
            except ValueError as error:
                raise AutopatchError(f"{variable}={text!r} is not valid: {error}") from None
        if values.get("enabled") is False:
            return Options(enabled=False)
    return Options(**values)


def unknown_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    """A message for each AUTOPATCH_* name that means nothing."""
    return [
        f"{name} is not a variable that autopatch knows.{did_you_mean(name.upper(), VARIABLES)}"
        for name, value in environ.items()
        if name.upper().startswith("AUTOPATCH_") and name not in VARIABLES and value.strip()
    ]


def unknown_patches(chosen: Options) -> list[str]:
    """These are only warnings, since one setting often serves machines with different versions of autopatch."""
    known = [*NAMES, *selection.GROUPS]
    return [
        f"{variable_for(field)} names {name}, but this autopatch has no such patch.{did_you_mean(name, known)}"
        for field in ("enable", "disable", "only")
        for name in getattr(chosen, field)
        if not selection.matching([name])
    ]
