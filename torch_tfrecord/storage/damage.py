"""What to say about bytes that are not records.

Streams and framers raise `Damage`, and the cursor adds which shard and record it was in. The functions below it guess
from a file's first bytes what the file really is, so that an error can say "The file is Parquet".
"""

from __future__ import annotations

import re
import struct

from torch_tfrecord.native import codes, core

REST = 2**62  # as a number of bytes: all the rest of the shard
LFS_POINTER = b"version https://git-lfs"
ARRAY_RECORD = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"  # how such a file starts

CHANGED = "the file changed while in use. Make the dataset again once it is written."
NO_TFRECORD = "it is no TFRecord file."
ONLY_ZEROS = "it holds only zeros, as a crash or a failed download may leave. Restore the file."
OTHER_DATASETS = "FixedLengthDataset reads records of one length, and CSVDataset and TextLineDataset read text."
_UNPACK = "The file is compressed with {}, which we do not read. Unpack it, or write it with gzip or zstd."
_CONVERT = "The file is {}, which we do not read. Load it with its own library, and pass that to write_shards."

# Magic bytes, and suffixes, of files that we do not read
_COMPRESSIONS = {
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0": "snappy",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "LZ4",
    rb"\x89LZO\0": "LZO",
    rb"7z\xbc\xaf\x27\x1c": "7-Zip",
    rb"Rar!\x1a\x07": "RAR",
}
_SUFFIXES = {"snappy": "snappy", "lz4": "LZ4", "lzo_deflate": "LZO", "br": "Brotli", "lzma": "LZMA", "Z": "compress"}
_FORMATS = {
    rb"PAR1[\0-\x08\x15]": "Parquet",
    rb"ARROW1\0|\xff{4}(?s:..)\0\0\x10\0\0\0": "Arrow",
    rb"Obj\x01": "Avro",
    rb"ORC[\0-\x08\x11]|ORC\n(?s:.)[\0-\x08\n\x12]": "ORC",
    rb"SEQ[\x04-\x06]": "a Hadoop SequenceFile",
    rb"\x89HDF\r\n": "HDF5",
    rb"\x93NUMPY": "a NumPy array",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x0a\x23\xd7\xce": "MXNet's RecordIO",
}
_SIGNATURES = {
    re.escape(LFS_POINTER): "The file is a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)\b": (
        "The file is an HTML page, probably the error page of a failed download. Download it again."
    ),
    rb"\s*<(\?xml|Error>)": "The file is XML, probably the error reply of a failed download. Download it again.",
    rb"PK\x03\x04": "The file is a zip archive or a spreadsheet. Unpack or export it first.",
    rb"(?s).{257}ustar(\x0000|  \0)": "The file is a tar archive. Unpack it first.",
}


class Damage(Exception):
    """The bytes that come next in a stream are not a record.

    `skip` is how many bytes to pass over: `REST` for the rest of the shard, or None to let the framer's `resync` find
    the next record. `gap` says that those bytes may hold many records. `fatal` damage is an error even under
    `on_error="skip"`.
    """

    def __init__(self, cause: str, skip: int | None = REST, *, gap: bool = False, fatal: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.skip, self.gap, self.fatal = cause, skip, gap, fatal


class Garbled(Damage):
    """Damage that shows late, as by a compressed stream's checksum, so that earlier records may be wrong too."""


def too_large(size: int | None, limit: int, skip: int | None, likely: str = "") -> Damage:
    """Return the damage for a record over `max_record_bytes`. `likely` is a sentence that names a likely cause."""
    found = "is longer" if size is None else f"has {size} bytes, more"
    return Damage(f"the record {found} than max_record_bytes={limit}. {likely}Raise that limit if it is real.", skip)


def other_compression(head: bytes) -> str | None:
    """Return a message if the file has a compression that we do not read."""
    # Hadoop, and so Spark, writes no magic bytes: only the plain and the stored size of each snappy block.
    is_hadoop = _snappy_size(head[8:], int.from_bytes(head[4:8])) == int.from_bytes(head[:4])
    name = "snappy" if is_hadoop else _first_match(_COMPRESSIONS, head)
    return name and _UNPACK.format(name)


def unread_format(head: bytes) -> str | None:
    """Return a message if the file is not corrupt, but has a format or compression that we do not read."""
    if head.startswith(ARRAY_RECORD):
        return "The file is ArrayRecord, which TFRecordDataset reads from a disk or mount, and not beside TFRecords."
    name = _first_match(_FORMATS, head)
    return _CONVERT.format(name) if name else other_compression(head)


def unmarked_compression(head: bytes, base: str) -> str | None:
    """Return a message if the file seems to have a compression with no magic bytes, such as TensorFlow's snappy.

    This is only a guess, for a file that has already failed as TFRecord. `base` is its name.
    """
    name = "snappy" if _snappy_size(head[4:], int.from_bytes(head[:4])) else _SUFFIXES.get(base.rpartition(".")[2])
    return name and _UNPACK.format(name)


def foreign_file(head: bytes) -> str | None:
    """Return a message if the file is something that no dataset reads, such as Parquet, a zip or a web page."""
    return unread_format(head) or _first_match(_SIGNATURES, head)


def unframed_file(head: bytes) -> str | None:
    """Return a message if the inflated bytes are an image, or compressed again. Only for TFRecord is that wrong."""
    if head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        return "The file is compressed twice. Unpack it once."
    if head.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return "The file is an image. Narrow the pattern, or run `torch-tfrecord convert images` on the folder."
    return None


def other_records(head: bytes, is_whole: bool) -> str | None:
    """Return a message if the file shows no trace of TFRecord, or None if it may be a damaged TFRecord file.

    `is_whole` says whether `head` is all of the file.
    """
    if len(head) > 4 and not re.search(rb"[\0-\x08\x0e-\x1f]", head[: 2**16]) and core.find_header(head) < 0:
        found = "It is text."
    elif _has_trace_of_frames(head, is_whole) or _has_trace_of_deflate(head):
        return None
    elif head.count(0) == len(head):
        return ONLY_ZEROS
    elif idx := re.match(rb"\0\0[\x08\x09\x0b-\x0e]([\x01-\x02]|[\x03-\x04](?=.{16}))", head, re.DOTALL):
        axes = idx[1][0]
        shape = struct.unpack_from(f">{axes - 1}I", head, 8)
        found = f"It looks like an idx file, as MNIST's are, with header_bytes={4 + 4 * axes} and shape {shape}."
    else:
        found = f"The checksum of the record's length fails, and no record follows in {len(head)} bytes."
    return f"{NO_TFRECORD} {found} {OTHER_DATASETS} If it is a stray file, narrow the pattern."


def _has_trace_of_deflate(head: bytes) -> bool:
    """Whether it starts within one bit of gzip's or zlib's magic bytes. Such a damaged file is detected as plain."""
    magics = b"\x1f\x8b\x08", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"
    return any((int.from_bytes(head[: len(magic)]) ^ int.from_bytes(magic)).bit_count() <= 1 for magic in magics)


def _has_trace_of_frames(head: bytes, is_whole: bool) -> bool:
    """Whether `head` may be from a damaged TFRecord file.

    It may if it has a sound header anywhere, or a first header with one wrong bit. If it could be one whole record,
    either that record's length or the length's checksum will do. So will having too few bytes to tell.
    """
    if len(head) < 12 or core.find_header(head) >= 0 or (not is_whole and head.count(0) == len(head)):
        return True
    length, checksum = struct.unpack_from("<QI", head)
    sole = [max(len(head) - 16, 0)] if is_whole else []
    lengths = [length, *sole, *(length ^ 1 << bit for bit in range(64))]
    checksums = (codes.mask(core.crc32c(candidate.to_bytes(8, "little"))) for candidate in lengths)
    return length in sole or any((expected ^ checksum).bit_count() <= 1 for expected in checksums)


def _first_match(signatures: dict[bytes, str], head: bytes) -> str | None:
    return next((found for signature, found in signatures.items() if re.match(signature, head)), None)


def _snappy_size(data: bytes, stored: int) -> int | None:
    """Return the inflated size that a snappy block states first, if a literal follows and `stored` bytes suit it."""
    match = re.match(rb"(?s)([\x80-\xff]{0,3}[\x01-\x7f])(.)", data)
    if not match or match[2][0] % 4:
        return None
    size = sum((byte & 127) << 7 * place for place, byte in enumerate(match[1]))
    return size if size // 22 < stored <= 32 + size * 7 // 6 else None
