import bz2
import gzip
import itertools
import lzma
import random
import struct
import zlib

import pytest

import torch_tfrecord as tfr
from tests.storage.reading import flipped, frames, opened, payloads, read, rot, until_error
from tests.support import FORMATS, encode, ids, open_numbered
from torch_tfrecord.storage import streams

RECORDS = payloads(10)
DATA = frames(RECORDS)
COMPRESSORS = {"gzip": gzip.compress, "zlib": zlib.compress}
OTHERS = {"bzip2": bz2.compress, "xz": lzma.compress, "zstd": streams.zstd.compress}


@pytest.fixture
def shard(tmp_path):
    def write(data, name="a"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("level", [0, 1, 2, 6, 9])
@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_told_by_content_at_any_level(shard, kind, level):
    assert read(opened(shard(COMPRESSORS[kind](DATA, level), "plain.tfrecord"))) == RECORDS


@pytest.mark.parametrize("length", [376, 35_615, 40_056, 559_903])
def test_a_plain_file_may_start_and_be_named_like_a_compressed_one(shard, length):
    assert read(opened(shard(frames([bytes(length), b"a"]), "a.gz"))) == [bytes(length), b"a"]


@pytest.mark.parametrize(
    ("data", "compression"),
    [(b"", None), (b"", "gzip"), (b"", "zlib"), (gzip.compress(b"", mtime=0), None), (zlib.compress(b""), None)],
)
def test_an_empty_shard_has_no_records(shard, data, compression):
    dataset = opened(shard(data), compression=compression)
    assert (len(dataset), read(dataset)) == (0, [])


def test_an_empty_zlib_file_is_not_an_empty_plain_one(shard):
    with pytest.raises(tfr.CorruptRecordError, match='compression="zlib"'):
        read(opened(shard(zlib.compress(b"")), compression="none"))


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_every_member_is_read_wherever_they_meet_and_past_empty_ones(shard, kind):
    for at in range(50):
        members = b"".join(map(COMPRESSORS[kind], (DATA[:at], b"", DATA[at:])))
        assert list(tfr.read_records(shard(members))) == RECORDS


@pytest.mark.parametrize("threads", [0, 2])
def test_shards_of_each_kind_mix_and_may_inflate_a_hundredfold(shard, tmp_path, threads):
    records = payloads(1000, size=3000)
    assert shard(gzip.compress(frames(records)), "a").stat().st_size < 30_000
    shard(zlib.compress(DATA), "b")
    shard(DATA, "c")
    assert read(opened(tmp_path, threads=threads)) == records + RECORDS + RECORDS


@pytest.mark.parametrize("zeros", [1, 3, 512, 600_000])
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_zeros_after_a_member_are_padding(shard, compress, zeros):
    assert gzip.decompress((gzip.compress(DATA) + bytes(zeros)) * 2) == DATA * 2
    for members in 1, 2:
        dataset = opened(shard((compress(DATA) + bytes(zeros)) * members))
        assert (len(dataset), read(dataset)) == (10 * members, RECORDS * members)


def test_zeros_in_place_of_a_member_or_of_its_end_are_damage(shard):
    data = gzip.compress(DATA)
    for damaged in bytes(len(data)), bytes(4) + data, data[:-8] + bytes(512), data[:30] + bytes(512):
        assert isinstance(until_error(opened(shard(damaged), compression="gzip"))[1], tfr.CorruptRecordError)


JUNK = [b"\n", b"some junk that is longer than a header", bytes(512) + b"junk"]


@pytest.mark.parametrize(
    ("kind", "extra"), [*itertools.product(COMPRESSORS, JUNK), ("zlib", b"\0"), ("zlib", bytes(512))]
)
def test_bytes_after_the_stream_are_an_error_after_all_its_records(shard, kind, extra):
    seen, error = until_error(opened(shard(COMPRESSORS[kind](DATA) + extra)))
    assert (seen, type(error), error.record) == (RECORDS, tfr.CorruptRecordError, 10)


@pytest.mark.parametrize(("kind", "bits"), [("gzip", 31), ("zlib", 15)])
def test_every_cut_of_the_stream_is_an_error_after_the_records_that_are_left(shard, kind, bits):
    data = COMPRESSORS[kind](DATA)
    for size in range(1, len(data)):
        seen, error = until_error(tfr.read_records(shard(data[:size])))
        whole = len(zlib.decompressobj(bits).decompress(data[:size])) // 24
        assert (seen, type(error)) == (RECORDS[:whole], tfr.CorruptRecordError)
        assert (error.record, error.offset) == (whole, whole * 24)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_flipped_bit_in_the_stream_is_an_error_wherever_zlib_sees_one(shard, kind):
    data = COMPRESSORS[kind](DATA)
    for byte in range(len(data)):
        for bit in range(8):
            path = shard(flipped(data, byte, bit))
            try:
                zlib.decompress(path.read_bytes(), 47)
            except zlib.error:
                seen, error = until_error(tfr.read_records(path))
                # A wrong back-reference can repeat a whole record, which only the stream's own checksum reveals.
                assert (set(seen) - set(RECORDS), type(error)) == (set(), tfr.CorruptRecordError), (byte, bit)
            else:
                assert list(tfr.read_records(path)) == RECORDS, (byte, bit)


@pytest.mark.parametrize("counts", ["index", "scan", "none"])
@pytest.mark.parametrize(("kind", "byte"), [("gzip", -6), ("gzip", -1), ("zlib", -1)])
def test_a_wrong_trailer_is_an_error_after_all_the_records(tmp_path, kind, byte, counts):
    records = [random.Random(number).randbytes(1000) for number in range(700)]
    (path,) = tfr.write_shards(tmp_path / "a", records, compression=kind)
    if counts != "index":
        (tmp_path / "a.index.json").unlink()
    dataset = opened(path, scan=False) if counts != "scan" else None
    with open(path, "rb") as file:
        rot(path, flipped(file.read(), byte))
    seen, error = until_error(opened(path) if dataset is None else dataset)
    assert seen == records
    assert f"the {kind} stream is damaged" in str(error)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", OTHERS)
def test_other_compressions_are_streams_in_every_format(shard, kind, format):
    data = encode(format, range(300))
    path = shard(b"".join(map(OTHERS[kind], (data[:101], b"", data[101:]))))
    dataset = open_numbered(path, format)
    assert (len(dataset), ids(dataset)) == (300, list(range(300)))
    assert sorted(ids(open_numbered(path, format, compression=kind, threads=2, min_after_dequeue=9))) == ids(dataset)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_compressions_may_inflate_far_beyond_one_piece(shard, kind):
    records = payloads(3, size=1_500_000)
    assert read(opened(shard(OTHERS[kind](frames(records))), scan=False)) == records


@pytest.mark.parametrize("kind", OTHERS)
def test_damage_to_other_compressions_is_an_error_after_right_records(shard, kind):
    data = OTHERS[kind](DATA)
    for size in range(1, len(data)):
        seen, error = until_error(tfr.read_records(shard(data[:size])))
        assert (seen, type(error)) == (RECORDS[: len(seen)], tfr.CorruptRecordError)
    seen, error = until_error(tfr.read_records(shard(data + b"some junk after it")))
    assert (seen, type(error)) == (RECORDS, tfr.CorruptRecordError)
    assert isinstance(until_error(tfr.read_records(shard(flipped(data, len(data) // 2))))[1], tfr.CorruptRecordError)


def test_padding_between_xz_streams_and_skippable_zstd_frames_are_passed_over(shard):
    assert read(opened(shard((lzma.compress(DATA) + bytes(8)) * 2))) == RECORDS * 2
    assert read(opened(shard((struct.pack("<III", 0x184D2A50, 4, 7) + OTHERS["zstd"](DATA)) * 2))) == RECORDS * 2


def test_a_missing_library_is_named(shard, monkeypatch):
    monkeypatch.delitem(streams._LIBRARIES, "zstd")
    with pytest.raises(tfr.DataError, match=r"pip install backports\.zstd"):
        read(opened(shard(OTHERS["zstd"](DATA)), on_error="skip"))


def test_sparks_bzip2_is_read(real_data):
    assert ids(tfr.TFRecordDataset(real_data / "cases/records/part-0.tfrecord.bz2"))[:3] == [0, 1, 2]


@pytest.mark.parametrize("flags", [2, 8, 4 | 8, 8 | 16, 2 | 4 | 8 | 16])
def test_a_gzip_header_with_optional_fields_may_lie_across_two_reads(shard, monkeypatch, flags):
    plain = gzip.compress(DATA)
    fields = {4: b"\4\0AB\0\0", 8: b"name\0", 16: b"comment\0"}
    header = plain[:3] + bytes([flags]) + plain[4:10] + b"".join(fields[bit] for bit in fields if flags & bit)
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF) if flags & 2 else b""
    path = shard(plain + header + plain[10:])
    assert gzip.decompress(path.read_bytes()) == DATA * 2
    for inside in range(len(header) + 1):
        monkeypatch.setattr(streams, "_LOCAL_READ_BYTES", len(plain) + inside)
        assert list(tfr.read_records(path)) == RECORDS * 2, inside


@pytest.mark.parametrize("seed", range(5))
def test_records_of_any_size_cross_from_one_piece_of_a_stream_to_the_next(shard, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(streams, "_OUTPUT_BYTES", rng.choice([1000, 20_000, 100_000]))
    records = [rng.randbytes(rng.choice([0, 10, 3000, 17_000, 150_000])) for _ in range(30)]
    assert read(opened(shard(gzip.compress(frames(records), 1)))) == records
