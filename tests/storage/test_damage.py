import gzip
import io
import os
import struct
import subprocess
import sys
import tarfile
import zlib
from itertools import accumulate

import pytest

import torch_tfrecord as tfr
from tests.storage.reading import flipped, frames, load, opened, payloads, read, rot, until_error
from tests.support import FORMATS, _masked_crc, encode, example, open_numbered

RECORDS = [b"first", b"", b"the third", b"x"]
DATA = frames(RECORDS)
STARTS = [0, *accumulate(len(record) + 16 for record in RECORDS)]
WAYS = {
    "read_records": tfr.read_records,
    "scanned": opened,
    "uncounted": lambda path: opened(path, scan=False),
}


def assert_error_at_the_record_of(byte, items, path):
    number = sum(start <= byte for start in STARTS) - 1
    seen, error = until_error(items)
    assert seen == RECORDS[:number]
    assert type(error) is tfr.CorruptRecordError
    assert (error.path, error.record, error.offset) == (str(path), number, STARTS[number])
    assert str(error).startswith(f"{path}, record {number} (byte {STARTS[number]}): ")


@pytest.mark.parametrize("way", WAYS)
def test_every_flipped_bit_is_an_error_at_its_record(tmp_path, way):
    for byte in range(len(DATA)):
        for bit in range(8):
            (tmp_path / "a").write_bytes(flipped(DATA, byte, bit))
            assert_error_at_the_record_of(byte, WAYS[way](tmp_path / "a"), tmp_path / "a")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("way", WAYS)
def test_every_cut_inside_a_record_is_an_error_at_that_record(tmp_path, way, compress):
    for size in set(range(len(DATA))) - set(STARTS):
        (tmp_path / "a").write_bytes(compress(DATA[:size]))
        assert_error_at_the_record_of(size, WAYS[way](tmp_path / "a"), tmp_path / "a")


@pytest.mark.parametrize("extra", [b"\n", bytes(32), b"some text that follows"])
@pytest.mark.parametrize("way", WAYS)
def test_bytes_after_the_last_record_are_an_error(tmp_path, way, extra):
    (tmp_path / "a").write_bytes(DATA + extra)
    assert_error_at_the_record_of(len(DATA), WAYS[way](tmp_path / "a"), tmp_path / "a")


@pytest.mark.parametrize("options", [{}, {"min_after_dequeue": 50}, {"batch_size": 7, "threads": 2}], ids=str)
def test_damage_far_into_an_indexed_shard_is_located(tmp_path, options):
    paths = tfr.write_shards(tmp_path / "a", payloads(6000, size=184), records_per_shard=3000)
    with open(paths[1], "r+b") as file:
        file.seek(2500 * 200 + 50)
        file.write(b"!")
    _, error = until_error(opened(paths, **options))
    assert (error.path, error.record, error.offset) == (paths[1], 2500, 500_000)


def tar_of(data):
    archive, member = io.BytesIO(), tarfile.TarInfo("train.tfrecord")
    member.size = len(data)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


FOREIGN = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html><title>404</title></html>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "zip archive": b"PK\x03\x04" + bytes(40),
    "tar archive": gzip.compress(tar_of(frames([example(0)]))),
    "compressed twice": gzip.compress(gzip.compress(DATA)),
    "an image": b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(40),
}


@pytest.mark.parametrize("guess", FOREIGN)
@pytest.mark.parametrize("features", [None, {"id": "int64"}], ids=["inferred", "given"])
def test_a_file_that_is_something_else_is_named_as_that(tmp_path, guess, features):
    (tmp_path / "a").write_bytes(FOREIGN[guess])
    with pytest.raises(tfr.CorruptRecordError, match=rf"record 0 \(byte 0\).*{guess}"):
        list(tfr.TFRecordDataset(tmp_path / "a", features))


def snappy_block(data):
    """Encode up to 127 bytes as one snappy literal."""
    block = bytes([len(data), 60 << 2, len(data) - 1]) + data
    return len(block).to_bytes(4) + block


UNREAD = {
    "Hadoop's": ("a", "snappy", len(DATA).to_bytes(4) + snappy_block(DATA)),
    "TensorFlow's": ("a", "snappy", snappy_block(DATA)),
    "framed": ("a", "snappy", b"\xff\x06\0\0sNaPpY" + bytes(40)),
    "lz4": ("a", "LZ4", b"\x04\x22\x4d\x18" + bytes(40)),
    "brotli": ("a.br", "Brotli", bytes(range(200, 250))),
    "parquet": ("a", "Parquet", b"PAR1\x15\x04" + bytes(40)),
    "avro in gzip": ("a", "Avro", gzip.compress(b"Obj\x01" + bytes(40))),
    "numpy": ("a", "NumPy", b"\x93NUMPY" + bytes(40)),
}


@pytest.mark.parametrize("kind", UNREAD)
@pytest.mark.parametrize("features", [None, {"id": "int64"}], ids=["inferred", "given"])
def test_a_healthy_file_in_another_format_is_named_and_not_called_corrupt(tmp_path, kind, features):
    name, format, data = UNREAD[kind]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(tfr.DataError, match=f"{format}.*which we do not read") as caught:
        list(tfr.TFRecordDataset(tmp_path / name, features))
    assert not isinstance(caught.value, tfr.CorruptRecordError)
    assert "Restore" not in str(caught.value)


@pytest.mark.parametrize("format", FORMATS)
def test_sparks_snappy_is_named_in_every_format(real_data, format):
    with pytest.raises(tfr.DataError, match=r"compressed with snappy.*Unpack it") as caught:
        list(open_numbered(real_data / "cases/records/part-0.tfrecord.snappy", format))
    assert not isinstance(caught.value, tfr.CorruptRecordError)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)], ids=["plain", "gzip"])
@pytest.mark.parametrize("deleted", [False, True], ids=["rewritten", "deleted"])
def test_a_shard_that_changes_before_its_reader_opens_it_is_an_error(tmp_path, format, compress, deleted):
    for name, first in ("a", 1000), ("b", 1007):
        (tmp_path / name).write_bytes(compress(encode(format, range(first, first + 7))))
        os.utime(tmp_path / name, (0, 0))
    dataset = open_numbered(tmp_path, format, on_error="skip")
    (tmp_path / "b").unlink() if deleted else (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes())
    with pytest.raises(tfr.DataError, match=f"/b.*the file {'was deleted' if deleted else 'changed'}") as caught:
        list(dataset)
    assert isinstance(caught.value, FileNotFoundError) == deleted


@pytest.mark.parametrize("given", ["none", "gzip", "zlib"])
@pytest.mark.parametrize(("real", "compress"), [("none", bytes), ("gzip", gzip.compress), ("zlib", zlib.compress)])
def test_a_wrong_compression_argument_is_named(tmp_path, given, real, compress):
    (tmp_path / "a").write_bytes(compress(DATA))
    if given == real:
        assert read(opened(tmp_path, compression=given.upper())) == RECORDS
    else:
        with pytest.raises(tfr.CorruptRecordError, match=f'suggests compression="{real}", not "{given}"'):
            read(opened(tmp_path, compression=given))


@pytest.mark.parametrize("scan", [None, False])
@pytest.mark.parametrize("size", [0, 900_000, 900_500], ids=["to nothing", "between records", "inside one"])
def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path, scan, size):
    records = payloads(3000, size=984)
    (tmp_path / "a").write_bytes(frames(records))
    samples = iter(opened(tmp_path, scan=scan))
    first = next(samples)["record"]
    os.truncate(tmp_path / "a", size)
    seen, error = until_error(samples)
    assert [first, *seen] == records[: error.record]
    assert isinstance(error, tfr.CorruptRecordError)
    assert "shrank" in str(error)
    assert f"had 3000000 bytes when the dataset was made, and has {size} now" in str(error)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("mode", ["r+b", "ab"], ids=["overwritten", "appended to"])
def test_a_file_that_changes_while_it_is_read_is_an_error_that_cannot_be_skipped(tmp_path, on_error, mode):
    (tmp_path / "a").write_bytes(frames(payloads(3000, size=984)))
    os.utime(tmp_path / "a", (0, 0))
    samples = iter(opened(tmp_path, on_error=on_error))
    next(samples)
    with open(tmp_path / "a", mode) as file:
        file.write(frames(payloads(3000, 5000, size=984)))
    seen, error = until_error(samples)
    assert seen == payloads(len(seen), 1, size=984)
    assert "changed while in use" in str(error)


@pytest.mark.parametrize(("count", "size"), [(20, 8), (5, 80)], ids=["more records", "fewer records"])
def test_a_file_of_the_same_size_that_replaces_a_counted_one_is_an_error(tmp_path, count, size):
    (tmp_path / "a").write_bytes(frames(payloads(10, size=32)))
    dataset = opened(tmp_path)
    rot(tmp_path / "a", frames(payloads(count, size=size)))
    with pytest.raises(tfr.DataError, match="changed after it was counted"):
        read(dataset)


def test_the_size_limit_is_exact_and_names_its_argument(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    assert read(opened(tmp_path, max_record_bytes=9)) == RECORDS
    with pytest.raises(tfr.DataError, match=r"record 2 .*9 bytes, more than max_record_bytes=8"):
        read(opened(tmp_path, max_record_bytes=8))


UNDER_A_CAP = """
import resource, sys, torch_tfrecord as tfr
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
for path in sys.argv[1:]:
    try:
        list(tfr.read_records(path))
    except tfr.CorruptRecordError as error:
        print(error)
"""


def test_lengths_drive_no_allocation_under_a_2_gb_cap(tmp_path):
    def header(length):
        return struct.pack("<Q", length) + _masked_crc(struct.pack("<Q", length))

    zeros = gzip.compress(bytes(2**24))
    files = {
        "length fails": flipped(header(2**30), 8) + bytes(100),
        "truncated": header(2**30) + bytes(100),
        "18446744073709551615 bytes, more than max_record_bytes": header(2**64 - 1) + bytes(100),
        "4294967296 bytes, more than max_record_bytes": gzip.compress(header(2**32)) + zeros * 256,
        "checksum of the record's length": zeros * 256,
    }
    for number, data in enumerate(files.values()):
        (tmp_path / str(number)).write_bytes(data)
    command = [sys.executable, "-c", UNDER_A_CAP, *map(str, range(len(files)))]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves address space
    result = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    for cause, line in zip(files, result.stdout.splitlines(), strict=True):
        assert cause in line


@pytest.mark.parametrize(
    ("last", "kind", "cause"),
    [
        (flipped(frames([example(2)]), 15), tfr.CorruptRecordError, "checksum"),
        (frames([b""]), tfr.FeatureError, 'feature "id"'),
    ],
    ids=["damage", "feature"],
)
def test_an_error_keeps_its_class_and_message_from_inside_a_worker(tmp_path, last, kind, cause):
    good = frames([example(0), example(1)])
    (tmp_path / "a").write_bytes(good + last)
    with pytest.raises(kind, match=rf"/a, record 2 \(byte {len(good)}\): .*{cause}"):
        load(tfr.TFRecordDataset(tmp_path, {"id": "int64"}), workers=2)


def test_a_path_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "a\x1b[2J\n").write_bytes(DATA[:5])
    _, error = until_error(tfr.read_records(tmp_path))
    assert r"a\x1b[2J\n, record 0" in str(error)
