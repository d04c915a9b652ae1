"""Intact files that are given to the wrong dataset, or with the wrong record size."""

import gzip
import random
import struct

import pytest

import torch_tfrecord as tfr
from tests.cli.conftest import run  # noqa: F401
from tests.index.folders import write_folder
from tests.support import encode, frame, ids

OTHERS = {
    "idx": (struct.pack(">4I", 0x803, 5, 28, 28) + bytes(5 * 784), r"idx.*header_bytes=16.*\(28, 28\)"),
    "labels": (struct.pack(">2I", 0x801, 9) + bytes(range(9)), "idx.*header_bytes=8"),
    "csv": (b"id,name\n1,a\n2,b\n", "text"),
    "pixels": (random.Random(0).randbytes(3 * 3073), ""),
    "tokens": (struct.pack("<50q", *range(50)), ""),
    "zeros": (bytes(2 * 3073), ""),
}


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize(
    "options", [{}, {"features": {"id": "int64"}, "scan": False}, {"parse": False, "on_error": "skip"}], ids=str
)
def test_the_constructor_says_that_it_is_no_tfrecord(tmp_path, kind, compress, scheme, options):
    content, guess = OTHERS[kind]
    name = "a.bin" if scheme and options else "a"  # a store is not asked without a reason
    (tmp_path / name).write_bytes(compress(content))
    with pytest.raises(
        tfr.DataError, match=f"/{name}: it is no TFRecord.*{guess}.*FixedLengthDataset.*CSVDataset"
    ) as error:
        tfr.TFRecordDataset(f"{scheme}{tmp_path}/{name}", **options)
    assert not isinstance(error.value, tfr.CorruptRecordError)


def test_a_stray_file_among_shards_is_refused_or_skipped(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}").write_bytes(OTHERS["idx"][0] if number == 7 else encode("tfrecord", [number]))
    with pytest.raises(tfr.DataError, match="/07: it is no TFRecord"):
        tfr.TFRecordDataset(tmp_path)
    with pytest.warns(UserWarning, match="Skipped: .*no TFRecord"):
        assert ids(tfr.TFRecordDataset(tmp_path, on_error="skip")) == [n for n in range(20) if n != 7]


def test_a_shard_of_zeros_among_good_ones_is_to_be_restored(tmp_path):
    for number in range(3):
        (tmp_path / str(number)).write_bytes(bytes(60) if number == 1 else encode("tfrecord", [number]))
    with pytest.raises(tfr.CorruptRecordError, match=r"/1, record 0 .*only zeros.*Restore the file\.$"):
        tfr.TFRecordDataset(tmp_path)
    with pytest.warns(UserWarning, match="Skipped: .*Restore the file"):
        assert ids(tfr.TFRecordDataset(tmp_path, on_error="skip")) == [0, 2]


def test_pixels_that_start_bright_are_not_called_text(tmp_path):
    (tmp_path / "a").write_bytes(b"\t" + b"\xf6" * 3072 + OTHERS["pixels"][0])
    with pytest.raises(tfr.DataError, match=r"no TFRecord file\. The checksum"):
        tfr.TFRecordDataset(tmp_path / "a")


@pytest.mark.parametrize(("records", "lost"), [(1, 4), (3, 4096)])
def test_a_tfrecord_file_with_a_damaged_start_is_still_called_damaged(tmp_path, records, lost):
    content = frame(b"x" * 5000) * records
    (tmp_path / "a").write_bytes(b"?" * lost + content[lost:])
    dataset = tfr.TFRecordDataset(tmp_path / "a", parse=False)
    with pytest.raises(tfr.CorruptRecordError, match=r"record 0 .*Restore the file"):
        list(dataset)


def test_a_scan_that_finds_fewer_records_than_tfds_counted_is_an_error(tmp_path):
    shard = min(write_folder(tmp_path, {"train": [5, 5]}).glob("*.tfrecord-*"))
    shard.write_bytes(encode("tfrecord", range(3)))
    with pytest.raises(tfr.CorruptRecordError, match="5 records, but it holds 3"), pytest.warns(UserWarning):
        tfr.TFRecordDataset(tmp_path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("command", ["head", "inspect", "verify"])
def test_the_command_names_what_a_file_needs(run, tmp_path, compress, command):  # noqa: F811
    (path := tmp_path / "a").write_bytes(compress(OTHERS["idx"][0] + b"!"))
    fixed = "--record-bytes", 784, "--header-bytes", 16
    for flags, message in ((), "no TFRecord file. It looks like an idx"), (fixed, "drop_partial="):
        result = run(command, path, *flags)
        assert result.status == 1 and message in result.out + result.err
    assert run(command, path, *fixed, "--drop-partial").status == 0
