"""Reaches a `torch.distributed` Store, and gives up on one that is dead or slow."""

from __future__ import annotations

import errno
import ipaddress
import socket
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

from autopatch.core import log, options, ranks
from autopatch.core.locks import after_fork
from autopatch.core.unsafe import add_reference

T = TypeVar("T")

PATIENCE = 4.0  # seconds that a slow store may cost a process in all
_NORMAL_DELAY = 0.1  # a call that takes no longer costs no patience


class Connection:
    def __init__(self, name: str, open_store: Callable[[], Any], address: Any = None, *, keep: bool = True) -> None:
        self.name = name
        self._open = open_store
        self._address = address
        self._keep = keep
        self._store: Any = None
        self._patience = PATIENCE
        self.failed = False

    def call(self, operation: Callable[[Any], T]) -> T | None:
        """Return the operation's result, or None once the store has failed."""
        if self.failed:
            return None
        outcome: list[Any] = []

        def work() -> None:
            try:
                self._knock()
                store = self._open() if self._store is None else self._store
                self._store = store if self._keep else None
                outcome.append(operation(store))
            except Exception as error:
                outcome.append(error)

        # The store's own timeout does not cover a stalled server, so the deadline comes from outside the call.
        helper = threading.Thread(target=work, name="autopatch-store", daemon=True)
        start = time.monotonic()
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

    def _knock(self) -> None:
        """Wait for the server first. Without one, torch's client fills stderr, and can abort the process at exit."""
        while self._address:
            try:
                return socket.create_connection(self._address).close()
            except OSError:
                if self._store is not None or self.failed:  # or else rank 0 may be yet to start
                    raise
                time.sleep(_NORMAL_DELAY)

    def give_up(self, reason: str) -> None:
        self.failed = True
        log.suspect(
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
        _connection = _connection or _connect_to_url(url)
        return _connection
    distributed = ranks.process_group()
    if distributed is None:
        log.suspect(
            "AUTOPATCH_RANKS=spmd, but a kernel is being tuned while there is no process group, so this rank "
            "tunes it alone. Call init_process_group first, or set AUTOPATCH_STORE."
        )
        return None
    if _group() is not distributed.group.WORLD:
        _connection = _connect_to_group(distributed)
        _group = weakref.ref(distributed.group.WORLD)
    return _connection


def _connect_to_group(distributed: Any) -> Connection:
    default_store = distributed.distributed_c10d._get_default_store
    base = default_store()
    while isinstance(base, distributed.PrefixStore):
        base = base.underlying_store
    if isinstance(base, distributed.TCPStore):
        # The application's own client blocks us for as long as the application waits on it.
        return Connection("the process group's", lambda: default_store().clone(), (base.host, base.port))
    # Keeping a FileStore would keep its file after destroy_process_group, and poison the next group.
    return Connection("the process group's", default_store, keep=False)


def _connect_to_url(url: str) -> Connection:
    import torch.distributed as distributed

    def open_file() -> Any:
        path = url.removeprefix("file://")
        open(path, "ab").close()  # FileStore would retry a missing folder for minutes
        store = distributed.FileStore(path, -1)
        add_reference(store)  # its destructor removes the file with the last user, but a rank may be yet to start
        return store

    if url.startswith("file://"):
        return Connection(url, open_file)
    serve(distributed)
    address = urlsplit(url).hostname, urlsplit(url).port
    # A timeout of its own would only make it noisy.
    return Connection(url, lambda: distributed.TCPStore(*address, timeout=timedelta(days=7)), address)


def serve(distributed: Any) -> None:
    global _server
    if _server is not None or ranks.rank() != 0:
        return
    url = urlsplit(options.current.store)
    listener = _listen(str(url.hostname), url.port)
    if listener is None:
        return
    host = listener.getsockname()[0]
    _server = distributed.TCPStore(
        host, url.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    if ipaddress.ip_address(host).is_loopback and ranks.spans_hosts():
        log.suspect_later(
            f"on rank 0's host, {url.hostname} is the loopback address {host}, so ranks on other hosts cannot reach "
            "the store and will tune alone. Put that host's network address in AUTOPATCH_STORE, or correct /etc/hosts."
        )


def _listen(host: str, port: int | None) -> socket.socket | None:
    """Listen on one address of that host. TCPStore itself would listen on every interface."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        return None  # the first tuning says so, when it cannot connect
    # Other hosts can reach no loopback address, and more of them have IPv4.
    found.sort(key=lambda one: (ipaddress.ip_address(one[4][0]).is_loopback, one[0] != socket.AF_INET))
    for family, _, _, _, address in found:
        try:
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # something serves it already
                break
    return None  # or it is another host's address


def forget() -> None:
    global _connection, _group
    _connection = None
    _group = type(None)


def _forget_parents_sockets() -> None:
    if _server is not None:  # its destructor would wait for a thread that the fork left behind
        add_reference(_server)
    forget()


after_fork(_forget_parents_sockets)
