"""Reaches a `torch.distributed` Store, and gives up on one that is dead or slow."""

from __future__ import annotations

import ctypes
import socket
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .. import options, problems
from ..edits import Edits, NotNeeded, expect
from ..locks import after_fork
from . import identity

T = TypeVar("T")

PATIENCE = 4.0  # seconds that a slow store may cost a process in all
_NORMAL_DELAY = 0.1  # a call that takes no longer costs no patience


class Connection:
    def __init__(self, name: str, open_store: Callable[[], Any], *, keep: bool = True) -> None:
        self.name, self._open, self._keep = name, open_store, keep
        self._store: Any = None
        self._patience = PATIENCE
        self.failed = False

    def call(self, operation: Callable[[Any], T]) -> T | None:
        """The operation's result; None once the store has failed."""
        if self.failed:
            return None
        outcome: list[Any] = []

        def work() -> None:
            try:
                store = self._open() if self._store is None else self._store
                self._store = store if self._keep else None
                outcome.append(operation(store))
            except Exception as error:
                outcome.append(error)

        # A stalled server outlasts the store's own timeout, so the deadline comes from outside the call.
        helper, start = threading.Thread(target=work, name="autopatch-store", daemon=True), time.monotonic()
        helper.start()
        helper.join(self._patience + _NORMAL_DELAY)
        self._patience -= max(0.0, time.monotonic() - start - _NORMAL_DELAY)
        if not outcome:
            self.give_up(f"it has kept this rank waiting for {PATIENCE:g} s")
        elif isinstance(outcome[0], Exception):
            self.give_up(f"{type(outcome[0]).__name__}: {str(outcome[0]).partition(chr(10))[0]}")
        else:
            return outcome[0]  # type: ignore[no-any-return]
        return None

    def give_up(self, reason: str) -> None:
        self.failed = True
        problems.suspect(
            f"the store ({self.name}) failed: {reason}. This rank tunes alone from here on, "
            "so its results may differ from other ranks'.",
            topic=self,
        )


_connection: Connection | None = None
_group: Callable[[], Any] = type(None)  # a weak reference to the process group that _connection belongs to
_server: Any = None


def connection() -> Connection | None:
    global _connection, _group
    if url := options.current.store:
        _connection = _connection or Connection(url, lambda: _open_url(url))
        return _connection
    distributed = identity.process_group()
    if distributed is None:
        problems.suspect(
            "AUTOPATCH_RANKS=spmd, but a kernel is being tuned while there is no process group, so this rank "
            "tunes it alone. Call init_process_group first, or set AUTOPATCH_STORE."
        )
        return None
    if _group() is not distributed.group.WORLD:
        _connection, _group = _connect_to_group(distributed), weakref.ref(distributed.group.WORLD)
    return _connection


def _connect_to_group(distributed: Any) -> Connection:
    default_store = distributed.distributed_c10d._get_default_store
    base = default_store()
    while isinstance(base, distributed.PrefixStore):
        base = base.underlying_store
    if isinstance(base, distributed.TCPStore):
        # The application's own client blocks us for as long as the application waits on it.
        return Connection("the process group's", lambda: default_store().clone())
    # Keeping a FileStore would keep its file after destroy_process_group, and poison the next group.
    return Connection("the process group's", default_store, keep=False)


def _open_url(url: str) -> Any:
    import torch.distributed as distributed

    if url.startswith("file://"):
        path = url.removeprefix("file://")
        open(path, "ab").close()  # FileStore would retry a missing folder for minutes
        store = distributed.FileStore(path, -1)
        # Its destructor removes the file when the last user leaves, but another rank may be yet to start.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
        return store
    _serve(distributed)
    address = urlsplit(url)
    return distributed.TCPStore(address.hostname, address.port, is_master=False, timeout=timedelta(seconds=PATIENCE))


def serve_from_rank_zero(distributed: Any, edits: Edits) -> None:
    """Rank 0 serves a tcp:// store from the start, since it may never run a kernel itself."""
    if options.current.rank_mode != "spmd":
        raise NotNeeded("AUTOPATCH_RANKS is not spmd")
    expect(distributed, "FileStore", "PrefixStore", "TCPStore")
    expect(distributed.distributed_c10d, "_get_default_store")
    edits.on_undo(_forget)
    if (options.current.store or "").startswith("tcp://"):
        _serve(distributed)


def _serve(distributed: Any) -> None:
    global _server
    if _server is not None or identity.rank() != 0:
        return
    address = urlsplit(options.current.store)
    host: Any = address.hostname
    try:
        # Bound here, since TCPStore would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, address.port), family=family, backlog=socket.SOMAXCONN)
    except OSError:
        return  # another host's address, or something serves it already
    _server = distributed.TCPStore(
        host, address.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _forget() -> None:
    global _connection, _group
    _connection, _group = None, type(None)


def _forget_parents_sockets() -> None:
    if _server is not None:  # its destructor would wait for a thread that the fork left behind
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_server))
    _forget()


after_fork(_forget_parents_sockets)
