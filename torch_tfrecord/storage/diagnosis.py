"""Guessing what a file is, when it is not what it should be."""

from __future__ import annotations

import re

LFS_POINTER = b"version https://git-lfs"

_SIGNATURES = {
    re.escape(LFS_POINTER): "The file is a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)\b": (
        "The file is an HTML page, probably the error page of a failed download. Download it again."
    ),
    rb"\s*<(\?xml|Error>)": "The file is XML, probably the error reply of a failed download. Download it again.",
    rb"PK\x03\x04": "The file is a zip archive or a spreadsheet. Unpack or export it first.",
    rb"PAR1": "The file is Parquet, which is not supported.",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "The file is compressed, but not with gzip or zlib. Unpack it first.",
    rb"(?s).{257}ustar(\x0000|  \0)": "The file is a tar archive. Unpack it first.",
}


def foreign_file(head: bytes) -> str | None:
    """What the file is and what to do, if its first bytes tell."""
    return next((guess for signature, guess in _SIGNATURES.items() if re.match(signature, head)), None)


def unframed_file(head: bytes) -> str | None:
    """The same, for what is only a mistake where checksummed frames are expected."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "The file is compressed twice. Unpack it once."
    if head.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return "The file is an image. Narrow the pattern, or run `torch-tfrecord convert images` on the folder."
    if len(head) > 4 and not re.search(rb"[\0-\x08\x0e-\x1f]", head):
        return "The file is text. Narrow the pattern, or read it with CSVDataset or TextLineDataset."
    return None
