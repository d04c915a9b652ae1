"""Formats with no checksum for each record, where only the file as a whole can show that something is wrong."""

import gzip
import os

import pytest

import torch_tfrecord as tfr
from tests.support import encode, ids, open_numbered, write_numbered

pytestmark = pytest.mark.parametrize("format", ["fixed", "csv", "text"])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("count", [3000, 2900])
def test_a_file_that_was_rewritten_after_the_count_is_refused(tmp_path, format, count, on_error):
    dataset = open_numbered(write_numbered(tmp_path, [3000], format), format, min_after_dequeue=10, on_error=on_error)
    (tmp_path / "part-000").write_bytes(encode(format, reversed(range(count))))
    os.utime(tmp_path / "part-000", (1, 1))
    with pytest.raises(tfr.CorruptRecordError, match=r"part-000.*(changed|shrank) while in use"):
        next(iter(dataset.subset(0, 0.9)))


def test_a_gzip_checksum_that_the_scan_saw_fail_stops_the_constructor(tmp_path, format):
    data = bytearray(gzip.compress(encode(format, range(3000)), compresslevel=0))
    data[data.index(encode(format, [1000])[-8:] if format == "fixed" else b"\n1000") + 1] ^= 2
    (tmp_path / "part").write_bytes(data)
    with pytest.raises(tfr.CorruptRecordError, match=r"gzip stream is damaged.*may be wrong"):
        open_numbered(tmp_path, format)
    skipping = open_numbered(tmp_path, format, on_error="skip")
    with pytest.warns(UserWarning, match=r"Skipped: .*may be wrong"):
        assert len(ids(skipping)) == 3000
