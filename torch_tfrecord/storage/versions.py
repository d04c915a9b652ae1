"""How each kind of store shows that a file has been written again."""

from __future__ import annotations

import time
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

# As fsspec's back ends name them: S3 and HTTP, GCS and Azure, Hugging Face, zip.
_TAGS = ("ETag", "etag", "blob_id", "CRC")
_TIMES = ("LastModified", "mtime", "Last-Modified", "modificationTime", "created")


def tag_of(info: dict[str, Any]) -> str | None:
    """What the store changes whenever the content does."""
    return next((str(info[key]).strip('"') for key in _TAGS if info.get(key)), None)


def modified_at(info: dict[str, Any]) -> float | None:
    key = next((key for key in _TIMES if info.get(key)), "")
    found = info.get(key)
    if key == "Last-Modified":
        with suppress(ValueError):
            found = parsedate_to_datetime(info[key])
    if isinstance(found, datetime):
        return found.timestamp()
    return found / (1000 if key == "modificationTime" else 1) if isinstance(found, int | float) else None


def version_of(info: dict[str, Any]) -> str | None:
    """None where a new file could pass for this one, as it could within the second that a coarse clock shows."""
    if tag := tag_of(info):
        return tag
    modified = modified_at(info)
    if modified is None or (modified % 1 == 0 and time.time() < modified + 2):
        return None
    return str(modified)
