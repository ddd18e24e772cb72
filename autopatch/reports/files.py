"""AUTOPATCH_REPORT=FILE: which file is this process's own, and how it is replaced."""

from __future__ import annotations

import errno
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .process import Report, is_idle

_KEPT = 3  # earlier runs' reports, as FILE.1, FILE.2 and so on

_SINCE = "_AUTOPATCH_REPORT_SINCE"  # when the job began. Older reports are an earlier run's


def begin_job() -> None:
    os.environ.setdefault(_SINCE, repr(time.time()))


class ReportFile:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self._since = float(os.environ.get(_SINCE, time.time()))
        self._written: str | None = None

    def write(self, report: Report, *, is_last: bool) -> None:
        path = self.pattern.replace("{pid}", str(report["pid"])).replace("{rank}", str(report["rank"] or 0))
        text = json.dumps(report, indent=2) + "\n"
        is_stream = path.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(path) and not os.path.isfile(path))
        if not is_stream:
            try:
                return self._replace(os.path.realpath(path), text, report)
            except OSError as error:
                # A file that is mounted alone, or whose folder is not ours, can only be written in place.
                if error.errno not in (errno.EBUSY, errno.EACCES, errno.EROFS) or not os.access(path, os.W_OK):
                    raise
        if is_last and not (is_idle(report) and not is_stream and _has_evidence(path)):
            with open(path, "w", encoding="utf-8") as out:
                out.write(text)

    def _replace(self, wanted: str, text: str, report: Report) -> None:
        folder = os.path.dirname(wanted)
        stem, ending = os.path.splitext(wanted)
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".autopatch-{report['host']}-{report['pid']}")
        try:
            with open(temporary, "w", encoding="utf-8") as out:
                out.write(text)
            path = wanted
            if self._written and self._written.startswith(f"{stem}.{report['pid']}"):
                path = self._written
            with _locked(folder):
                while self._is_anothers(path, report):
                    if is_idle(report):
                        return  # a launcher has nothing to add to what its rank has written
                    stem += f".{report['pid']}"
                    path = stem + ending
                with suppress(FileNotFoundError):
                    os.chmod(temporary, os.stat(path).st_mode)
                if path != self._written and _has_evidence(path):
                    if is_idle(report):
                        return  # a process that has done nothing displaces nothing
                    _keep_earlier(path)
                os.replace(temporary, path)
                if self._written not in (None, path) and _owner(self._written)[:2] == (report["host"], report["pid"]):
                    os.remove(str(self._written))  # it was named before the rank was known
            self._written = path
        finally:
            with suppress(FileNotFoundError):
                os.remove(temporary)

    def _is_anothers(self, path: str, report: Report) -> bool:
        host, pid, parent = _owner(path)
        is_here = host == report["host"]
        if pid is None or (is_here and pid == report["pid"]):
            return False
        if os.path.getmtime(path) > self._since:
            return True
        # A supervisor that never imports torch may have started us in the place of a worker that died.
        is_forked = getattr(sys.modules.get("_autopatch_hook"), "is_forked_worker", False)
        is_sibling = (is_forked or multiprocessing.parent_process() is not None) and parent == report["parent_pid"]
        return is_here and (is_sibling or os.path.exists(f"/proc/{pid}"))


def _has_evidence(path: str) -> bool:
    """A file that is no report counts too, since we cannot know that nobody needs it."""
    try:
        with open(path, "rb") as file:
            return not is_idle(json.load(file))
    except FileNotFoundError:
        return False
    except (ValueError, AttributeError):
        return os.path.getsize(path) > 0


def _keep_earlier(path: str) -> None:
    """One file must go. A supervisor may be restarting its worker, so we keep what a gate would fail if we can."""
    harmless = (number for number in range(_KEPT, 0, -1) if not _fails_a_gate(f"{path}.{number}"))
    for number in range(next(harmless, _KEPT), 0, -1):
        with suppress(FileNotFoundError):
            os.replace(f"{path}.{number - 1}" if number > 1 else path, f"{path}.{number}")


def _fails_a_gate(path: str) -> bool:
    with suppress(FileNotFoundError, ValueError, AttributeError), open(path, "rb") as file:
        return any(map(json.load(file).get, ("stalls", "running", "limit_hits", "not_compiled")))
    return False


def _owner(path: str | None) -> tuple[object, object, object]:
    with suppress(FileNotFoundError, ValueError, AttributeError), open(str(path), "rb") as file:
        found = json.load(file)
        return found.get("host"), found.get("pid"), found.get("parent_pid")
    return None, None, None


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Lock the folder itself, so that no lock file lies among the reports. A later write corrects any clash."""
    with ExitStack() as steps:
        with suppress(ImportError, OSError):
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            steps.callback(os.close, handle)
            deadline = time.monotonic() + 1  # someone else may lock it for good
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    steps.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a fork may have a copy of the handle
                    break
                time.sleep(0.002)
        yield
