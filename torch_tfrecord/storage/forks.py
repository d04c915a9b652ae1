"""Keeps a forked child, such as a DataLoader's worker, from closing the connections of its parent.

In a child, fsspec lets go of the file systems that it has cached. Freeing one takes its sockets out of the epoll set
that both processes share, and the parent then waits in vain for its replies. Python may collect garbage at any moment
after the fork, so we take hold of the file systems before it.
"""

from __future__ import annotations

import gc
import os
import sys

from fsspec import AbstractFileSystem

_held: list[object] = []  # the parent holds these during a fork, and the child for as long as it lives


def protect_connections() -> None:
    """Guard every later fork of this process. Call this once."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_held.pop, after_in_child=_after_fork_in_child)


def _before_fork() -> None:
    _held.append(_cached_instances(AbstractFileSystem))


def _cached_instances(kind: type[AbstractFileSystem]) -> list[AbstractFileSystem]:
    """Return the file systems that fsspec has cached, of this class and of those derived from it."""
    instances = list(kind._cache.values())
    for subclass in kind.__subclasses__():
        instances += _cached_instances(subclass)
    return instances


def _after_fork_in_child() -> None:
    gc.freeze()  # the parent's garbage is the parent's to close: that takes fsspec's thread, which a child lacks
    if smb := sys.modules.get("smbclient._pool"):  # the threads that served these did not survive the fork
        _held.append(smb._SMB_CONNECTIONS.copy())
        smb._SMB_CONNECTIONS.clear()
