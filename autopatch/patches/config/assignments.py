"""Who is writing a setting: the user's code, or torch's own."""

from __future__ import annotations

from functools import lru_cache
from types import FrameType

from autopatch.core import events

_CONFIG_MODULE = "torch.utils._config_module"
# These assign on their caller's behalf, so the caller decides.
_PUBLIC_SETTERS = {
    (_CONFIG_MODULE, "load_config"),
    ("torch", "use_deterministic_algorithms"),
    ("torch.nn.parallel.distributed", "__init__"),  # DistributedDataParallel
}
_PATCH_METHODS = ("__enter__", "__exit__")
_HELPERS = ("autopatch.", "unittest.mock", "contextlib")

SCALARS = frozenset((bool, int, float, str, type(None)))
LIMITS = ("recompile_limit", "accumulated_recompile_limit", "fail_on_recompile_limit_hit")


class Origin:
    """Where the user's code wrote a setting. Its text is worked out only if someone asks."""

    __slots__ = ("file", "line", "setter", "thread")

    def __init__(self, frame: FrameType, setter: str | None = None) -> None:
        self.file = frame.f_code.co_filename
        self.line = frame.f_lineno
        self.setter = setter  # the public setter in between, if any
        self.thread = events.thread_name()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} on thread {self.thread}"


@lru_cache(maxsize=1024)
def is_torch(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


@lru_cache(maxsize=1024)
def is_users(module: str) -> bool:
    return not (is_torch(module) or str(module).startswith(_HELPERS))


def find_origin(frame: FrameType) -> Origin | None:
    """Find the user's line behind this frame's read or write. Return None if torch does it for its own purposes."""
    setter = None
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__")
        if is_users(module):
            break
        function = frame.f_code.co_name
        if (module, function) in _PUBLIC_SETTERS:
            setter = function
        elif is_torch(module) and (module != _CONFIG_MODULE or function in _PATCH_METHODS):
            return None
        frame = frame.f_back
    return Origin(frame, setter)


def is_read_by_user(frame: FrameType) -> bool:
    """Take a quick look from one of the config module's frames. A worker's warm call has torch read many settings."""
    reader = frame
    while reader.f_globals is frame.f_globals and reader.f_back is not None:
        reader = reader.f_back
    return not is_torch(reader.f_globals.get("__name__")) and find_origin(frame) is not None


Place = tuple[str, str]  # a config module's name and a key

variables: dict[str, str] = {}  # by setting name: the AUTOPATCH_ variable that set its default
workers_have_assigned = False  # whether any worker has assigned a setting for itself
