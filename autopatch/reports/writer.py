"""AUTOPATCH_REPORT: when the report goes out. A file follows the work, since a signal ends a process with no notice."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import time
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`
from collections.abc import Callable, Sequence
from contextlib import suppress

from autopatch.core import events, log, options, recording
from autopatch.core.locks import Lock, after_fork
from autopatch.core.native_threads import start_native_thread

from . import files, process

_OWNER = "_AUTOPATCH_REPORT_PID"  # the first process to report; all that inherit this are its children
INTERVAL = 1.0  # seconds between two writes
_LONGEST_WAIT = 2.0  # seconds, for a write that decides a gate

_writing = Lock()


def _verdicts() -> list[object]:
    """What the gates of `autopatch report` go by. We write the file at once when one of these changes."""
    is_marked = events.ready_at is not None
    has_stalled = events.totals["stalls"] or events.under_way()
    outcomes = {outcome for _, outcome in events.not_compiled.copy()} - {"skipped"}
    # With no mark, `--ready-at` may later name any moment.
    progress = bool(has_stalled) if is_marked else events.latest_start
    return [is_marked, progress, bool(events.limit_hits), outcomes, recording.stopped_by]


class _Writer:
    """Keeps one process's report file up to date."""

    def __init__(self) -> None:
        self.is_stale = False
        self.has_ended = False
        self.rank: int | None = None
        self.file: files.ReportFile | None = None
        self.following = Lock()  # held by the thread that keeps the file current
        self.has_thread = False
        self.verdicts = _verdicts()

    def notice(self) -> None:
        self.is_stale = True
        with suppress(RuntimeError):  # no new threads, so the write at exit is the next
            if not events.lock._is_owned() and self.verdicts != (verdicts := _verdicts()):
                self.verdicts = verdicts
                self._write_now()
            elif not self.has_ended and not self.has_thread:
                start_native_thread(self._follow)

    def _write_now(self) -> None:
        """A CI job may stop the server as soon as a request has returned, and the gate must still see its stall."""
        written: SimpleQueue[None] = SimpleQueue()
        start_native_thread(lambda: written.put(self.write(is_last=False)))
        with suppress(Empty):  # the disk is slow, and the write goes on without us
            written.get(timeout=_LONGEST_WAIT)

    def _follow(self) -> None:
        """Only this thread sets `has_thread`, so Ctrl-C in `notice` cannot leave it set."""
        while self.is_stale and self.following.acquire(blocking=False):
            self.has_thread = True
            while self.is_stale:
                self.is_stale = False
                self.write(is_last=False)
                time.sleep(INTERVAL)
            self.has_thread = False
            self.following.release()

    @_writing.guard
    def write(self, *, is_last: bool) -> None:
        destination = options.current.report
        if destination and not self.has_ended:
            self.has_ended = is_last
            try:
                self._write(destination, is_last=is_last)
            except Exception as error:
                cause = getattr(error, "strerror", None) or repr(error)
                log.warn_once(f"AUTOPATCH_REPORT: cannot write {destination}: {cause}", topic="report")

    def _write(self, destination: str, *, is_last: bool) -> None:
        report = process.build(_patch_statuses())
        if report["rank"] is None:
            report["rank"] = self.rank  # its process group may have ended
        self.rank = report["rank"]
        is_idle = process.is_idle(report)
        if is_idle and (os.environ.get(_OWNER) != str(os.getpid()) or multiprocessing.parent_process() is not None):
            return
        if destination == options.STDERR:
            print(process.summary(report), file=sys.stderr, flush=True)
            return
        if self.file is None or self.file.pattern != destination:
            self.file = files.ReportFile(destination)
        self.file.write(report, is_last=is_last)


_patch_statuses: Callable[[], Sequence[tuple[str, str, str]]] = list
_writer = _Writer()
after_fork(_writer.__init__)  # type: ignore[misc]


def arrange(patch_statuses: Callable[[], Sequence[tuple[str, str, str]]]) -> None:
    global _patch_statuses
    _patch_statuses = patch_statuses
    os.environ.setdefault(_OWNER, str(os.getpid()))
    files.begin_job()
    events.on_event = _notice
    recording.on_stop[:] = [_notice]
    atexit.register(_end)
    # A forked child of multiprocessing leaves without running atexit.
    multiprocessing.util.register_after_fork(_end, _at_worker_exit)
    if multiprocessing.parent_process() is not None:
        _at_worker_exit(None)


def _notice() -> None:
    if options.current.report not in (None, options.STDERR):
        _writer.notice()


def _at_worker_exit(_: object) -> None:
    multiprocessing.util.Finalize(None, _end, exitpriority=0)


def _end() -> None:
    _writer.write(is_last=True)
