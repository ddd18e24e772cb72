"""Tells a cache file that a killed process or a dead node has left empty, cut off or filled with zeros."""

from __future__ import annotations

import json
import os
import struct

from . import log

_BINARIES = (".so", ".o", ".cubin", ".hsaco")
_JSON = (".json", ".best_config")
_ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian


def is_damaged(path: str) -> bool:
    """Warn and return True if the file is damaged. One that we cannot read, or of another kind, counts as whole."""
    if not path.endswith(_BINARIES + _JSON):
        return False
    try:
        with open(path, "rb") as file:
            if path.endswith(_JSON):
                json.load(file)
            elif os.fstat(file.fileno()).st_size < _least_size(file.read(64)):
                raise ValueError("it is cut off")
    except OSError:  # if upstream needs the file, it meets the same error
        return False
    except ValueError:
        warn(path, "damaged")
        return True
    return False


def _least_size(header: bytes) -> int:
    """Read from an ELF header how long its file must be. A linker writes the header last, so it may be all zeros."""
    if not any(header) or (len(header) < 64 and _ELF.startswith(header[: len(_ELF)])):
        raise ValueError("it has no header")
    if not header.startswith(_ELF):
        return 0
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<QQ6xHHHH", header, 32
    )
    return int(max(programs + program_size * program_count, sections + section_size * section_count))


def warn(path: str, state: str) -> None:
    log.warn_once(f"the cache file {path} is {state}, so it is made again")
