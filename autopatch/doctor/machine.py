"""Whether this machine can compile. Each finding is a warning, since only some programs need each thing."""

from __future__ import annotations

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path


def findings() -> Iterator[str]:
    yield from _cpp_compiler()
    inductors = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    yield from _cache_folder("Inductor", inductors or tempfile.gettempdir(), "TORCHINDUCTOR_CACHE_DIR")
    if find_spec("triton"):
        home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
        tritons = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
        yield from _cache_folder("Triton", tritons, "TRITON_CACHE_DIR")
        yield from _c_compiler()
    headers = [sysconfig.get_path("include", scheme) for scheme in (sysconfig.get_default_scheme(), "posix_prefix")]
    if not any(Path(folder, "Python.h").exists() for folder in headers):
        yield (
            f"{headers[0]} has no Python.h, so Triton's launchers and inductor's CPU kernels cannot be built. "
            "Install this Python's headers, such as Debian's python3-dev."
        )


def _cpp_compiler() -> Iterator[str]:
    name = os.environ.get("CXX", "clang++" if sysconfig.get_platform().startswith("macosx") else "g++")
    if not shutil.which(name):
        yield (
            f"There is no C++ compiler at {name}, so torch.compile fails for tensors on the CPU. "
            "Install g++, or set CXX to a compiler."
        )


def _c_compiler() -> Iterator[str]:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        yield (
            f"There is no C compiler at {' or '.join(names)}, so Triton cannot build its GPU driver and launchers. "
            "Install gcc, or set CC to a compiler."
        )


def _cache_folder(library: str, folder: str, variable: str) -> Iterator[str]:
    """Check that the folder can be written to, without leaving anything in it."""
    remedy = f"Set {variable} to a folder that this user can write to."
    if folder.startswith("~"):
        yield f"This user has no home folder, so {library} makes a folder named ~ for its cache. {remedy}"
        return
    path = Path(os.path.abspath(folder))
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    try:
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        yield (
            f"{library} cannot write to its cache folder {folder} ({error.strerror}), so each process compiles "
            f"everything again. {remedy}"
        )
