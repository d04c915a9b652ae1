"""Finding and reading what a converter starts from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import BadRow, MissingShardError, quote_some
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.index.scan import progress
from torch_tfrecord.records import Records
from torch_tfrecord.storage.patterns import Path


def source_folder(source: Path) -> str:
    folder = os.path.expanduser(source)
    if not os.path.isdir(folder):
        raise MissingShardError("there is no such folder. Pass the local folder that holds the files.", path=folder)
    return folder


def visible(folder: str) -> list[str]:
    return sorted(base for base in os.listdir(folder) if not base.startswith(".") and base != "__MACOSX")


def files_named(folder: str, pattern: str) -> list[str]:
    paths = (os.path.join(folder, base) for base in sorted(os.listdir(folder)) if re.fullmatch(pattern, base))
    return [path for path in paths if not os.path.isdir(path)]


def lacking(folder: str, wanted: str, fix: str) -> MissingShardError:
    held = quote_some(sorted(os.listdir(folder)), 8)
    return MissingShardError(f"the folder has no {wanted}. It holds: {held}. {fix}", path=folder)


def decoded(format: BaseFormat) -> Iterator[tuple[Records, Columns]]:
    """Every record in order, some at a time. Each part is valid until the next is asked for."""
    for records in format.walk():
        try:
            columns = format.decode(records, Request())
        except BadRow as bad:
            raise format.locate(records, bad) from None
        yield records, columns


def decoded_with_progress(format: BaseFormat, label: str = "Converting") -> Iterator[tuple[Records, Columns]]:
    counts = [shard.count for shard in format.shards]
    with progress(None if None in counts else sum(filter(None, counts)), label, " records") as advance:
        for records, columns in decoded(format):
            yield records, columns
            advance(records.size)
