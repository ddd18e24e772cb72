"""Runs in a new interpreter, with the user's variables: what is loaded, patched and wrong there?"""

from __future__ import annotations

import json
import logging
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from autopatch.core import versions
from autopatch.core.about import __version__
from autopatch.core.errors import AutopatchError
from autopatch.lifecycle import allocator_conf
from autopatch.lifecycle.catalog import PATCHES
from autopatch.lifecycle.switch import status

from . import machine


def main() -> None:
    findings: dict[str, Any] = {
        "versions": {"autopatch": __version__, "python": platform.python_version()},
        "patches": [],
        "errors": [],
        "warnings": [],
    }

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            kind = "errors" if record.levelno >= logging.ERROR else "warnings"
            findings[kind].append(record.getMessage().removeprefix("autopatch: "))

    logging.getLogger("autopatch").addHandler(Collector())
    findings["warnings"] += machine.findings()
    try:
        _load(findings)
    except AutopatchError as error:
        findings["errors"] += str(error).splitlines()
    except ImportError as error:
        findings["errors"].append(f"torch cannot be imported by {sys.executable}: {error}. Install torch there.")
    except (OSError, KeyError) as error:  # KeyError: this user has no passwd entry
        findings["errors"].append(
            f"Importing torch._dynamo failed with {type(error).__name__}: {error}. It makes inductor's cache folder, "
            "so set TORCHINDUCTOR_CACHE_DIR to a folder that this user can write to, and USER to any name."
        )
    findings["patches"] = [patch._asdict() for patch in status()]
    if aside := [patch for patch in status() if patch.reason.startswith("not tested")]:
        names = ", ".join(patch.name for patch in aside)
        findings["warnings"].append(f"These patches stand aside, {aside[0].reason}: {names}.")
    findings["errors"] = list(dict.fromkeys(findings["errors"]))
    findings["warnings"] = [warning for warning in findings["warnings"] if warning not in findings["errors"]]
    print(json.dumps(findings))


def _load(findings: dict[str, Any]) -> None:
    import torch

    findings["versions"]["torch"] = str(torch.__version__)
    findings["errors"] += _allocator_errors(torch)
    for name in ("torch._dynamo", *(stage.modules[0] for patch in PATCHES for stage in patch.stages)):
        with suppress(ImportError):
            import_module(name)
    findings["versions"]["triton"] = versions.loaded("triton") or None
    if settings_env := sys.modules.get("autopatch.patches.config.settings_env"):  # a variable sets a setting
        settings_env.check_before_compile()


def _allocator_errors(torch: Any) -> list[str]:
    keys = allocator_conf.allocator_keys(torch.__version__) or _keys_in_this_build(Path(torch.__file__).parent)
    errors = allocator_conf.findings(os.environ, keys)
    # This also applies the settings, which is why only this throw-away process calls it.
    apply_settings = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    for variable in allocator_conf.VARIABLES:
        if not errors and apply_settings and os.environ.get(variable):
            try:
                apply_settings(os.environ[variable])
            except (RuntimeError, ValueError, IndexError) as error:
                errors.append(f"{variable}: torch says: {str(error).splitlines()[0]}")
    return errors


def _keys_in_this_build(folder: Path) -> set[str]:
    """For a release that we do not know. Its headers list the device's keys, and its c10 library the common ones."""
    keys = allocator_conf.allocator_keys(versions.TESTED["torch"].first) or set()
    for header in folder.glob("include/c10/*/*AllocatorConfig.h"):
        keys.update(re.findall(r'"([a-z][a-z0-9_]+)"', header.read_text(encoding="utf-8")))
    for library in folder.glob("lib/*c10.*"):
        keys.update(word.decode() for word in re.findall(rb"(?<=\0)[a-z]+(?:_[a-z0-9]+)+(?=\0)", library.read_bytes()))
    return keys
