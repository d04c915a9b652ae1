"""What a store's errors mean. Each back end of fsspec has its own, and their text may hold secrets."""

from __future__ import annotations

import errno
from collections.abc import Callable
from http import HTTPStatus

from torch_tfrecord.errors import DataError, MissingShardError, printable

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class StoreError(DataError, OSError):
    """A store does not answer, or answers with an error."""


class Refused(StoreError, PermissionError):
    """A store will not do this for us, so it is no use to ask again."""


# SMB's errors are all of one class. These have no errno either: access is denied, and a name has a wildcard.
_SMB_STATUSES: dict[int, type[DataError]] = {0xC0000022: Refused, 0xC0000033: MissingShardError}


def _root(error: BaseException) -> BaseException:
    """fsspec's HTTP back end turns every failure of `info` into a FileNotFoundError."""
    cause = error.__cause__
    return cause if cause and isinstance(error, FileNotFoundError) and _is_network(cause) else error


def _is_network(error: BaseException) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def _status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp, gcsfs or httpx keep it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _kind(error: BaseException, reading: bool) -> type[DataError]:
    status = _status(error)
    if kind := _SMB_STATUSES.get(getattr(error, "ntstatus", 0)):
        return kind
    if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ENOENT or status in (404, 410):
        return MissingShardError
    if status:
        return Refused if status == 501 or (status < 500 and status not in (408, 429)) else StoreError
    # gcsfs raises a plain OSError for a 403.
    is_plain = type(error) is OSError and error.errno is None and (not reading or "Forbidden" in str(error))
    return Refused if is_plain or isinstance(error, PermissionError | NotImplementedError) else StoreError


def may_pass(error: Exception, reading: bool) -> bool:
    """Whether to try again. Before a file has been found, an error that is not the network's is a wrong option."""
    root = _root(error)
    is_network = (_is_network(root) and not isinstance(root, ValueError)) or _status(root) is not None
    return _kind(root, reading) is StoreError and (reading or is_network)


def translated(
    error: Exception, clean: Callable[[str], str], path: str, offset: int | None, attempts: int
) -> DataError:
    root = _root(error)
    kind, status = _kind(root, offset is not None), _status(root)
    if status:
        found = f"the server answers {status} {_PHRASES.get(status, 'Error')}"
    else:
        found = printable(clean(f"{type(root).__name__}: {root}")).rstrip(".: ")
    if kind is MissingShardError:
        cause = f"it does not exist, or no longer does ({found}). Check the path, or restore it."
    elif kind is Refused:
        cause = f"access is refused ({found}). Check the credentials in the URL or storage_options=, and their expiry."
    else:
        failed = f"reading failed after {attempts} attempts" if attempts > 1 else "the store failed"
        cause = f"{failed} ({found}). Check the connection and storage_options=."
    ours = kind(cause, path=path, offset=offset)
    assert isinstance(ours, OSError)
    ours.strerror = found
    return ours
