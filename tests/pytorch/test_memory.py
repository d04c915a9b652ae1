"""Small records are decoded many batches at once. That must not make a reader hold many large ones."""

import gzip
import itertools
import tracemalloc

import numpy as np
import psutil
import pytest

import torch_tfrecord as tfr
from tests.support import pooled_bytes


def peak_megabytes(dataset, records):
    tracemalloc.start()
    before, _ = pooled_bytes()
    try:
        assert sum(len(batch["id"]) for batch in dataset) == records
        return (tracemalloc.get_traced_memory()[1] + pooled_bytes()[1] - before) / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [100_000, 400_000])
def test_records_that_turn_large(tmp_path, size):
    count = 120_000_000 // size
    files = tfr.write_shards(tmp_path / "a", ({"id": i, "data": bytes(size * (i > 20))} for i in range(count)))
    assert peak_megabytes(tfr.TFRecordDataset(files, {"id": "int64"}, batch_size=4), count) < 80


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("size", "hop"), [(1, 1), (20_000, 2)])
def test_records_that_are_tiny_or_overlap(tmp_path, compress, size, hop):
    (tmp_path / "a").write_bytes(compress(bytes(2_000_000)))
    features = {"id": tfr.Raw("uint8", size)}
    dataset = tfr.FixedLengthDataset(tmp_path / "a", features, hop_bytes=hop, batch_size=8, threads=7)
    assert peak_megabytes(itertools.islice(dataset, 500), 4000) < 80


@pytest.mark.skipif(tfr.backend() != "native", reason="it is about the C core's memory")
def test_a_buffers_memory_goes_back_to_the_system_while_another_reader_is_open(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1_000_000))
    small, large = (
        iter(
            tfr.FixedLengthDataset(
                tmp_path / "a", {"x": tfr.Raw("uint8", 20_000)}, hop_bytes=1, min_after_dequeue=slots
            )
        )
        for slots in (0, 25_000)
    )
    next(small), next(large)
    before = psutil.Process().memory_info().rss
    large.close()
    assert before - psutil.Process().memory_info().rss > 300e6
    assert not next(small)["x"].any()


def test_small_records_with_large_defaults(tmp_path):
    files = tfr.write_shards(tmp_path / "a", ({"id": i} for i in range(1000)))
    features = {"id": "int64", "mask": tfr.Fixed("float32", (300, 300), default=0)}
    assert peak_megabytes(tfr.TFRecordDataset(files, features, batch_size=4), 1000) < 80


@pytest.mark.parametrize("threads", [1, 8])
def test_records_that_swell_when_decoded_ahead(tmp_path, threads):
    files = tfr.write_shards(tmp_path / "a", ({"id": i, "tokens": np.ones(1000, np.int64)} for i in range(30_000)))
    dataset = tfr.TFRecordDataset(files, {"id": "int64", "tokens": tfr.VarLen("int64")}, batch_size=4, threads=threads)
    assert peak_megabytes(dataset, 30_000) < 80
