"""Records that are decoded together for several large batches get an array for each. The batches must not show it."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import frame

RECORDS, SIZE, BATCH = 330, 4096, 16
PIXELS = np.random.default_rng(0).integers(0, 256, (RECORDS, SIZE), np.uint8)


def write(path, short=None):
    def payload(number):
        message = tfr.proto.Example()
        message.features.feature["x"].bytes_list.value.append(PIXELS[number, : SIZE - (number == short)].tobytes())
        return message.SerializeToString()

    path.write_bytes(b"".join(frame(payload(number)) for number in range(RECORDS)))
    return path


def check(batches, expected):
    assert [len(batch["x"]) for batch in batches[:-1]] == [BATCH] * (len(batches) - 1)
    assert torch.equal(torch.cat([batch["x"] for batch in batches]), torch.from_numpy(expected))
    assert all(batch["x"].untyped_storage().nbytes() == batch["x"].nbytes for batch in batches)


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("short", [None, 100])
def test_batches_are_right_whoever_makes_them_and_after_a_skipped_record(tmp_path, threads, short, recwarn):
    path, expected = write(tmp_path / "shard", short), PIXELS[np.arange(RECORDS) != short]
    dataset = tfr.TFRecordDataset(path, {"x": tfr.Raw("uint8", SIZE)}, threads=threads, on_error="skip")
    check(list(dataset.batch(BATCH)), expected)
    check(list(DataLoader(dataset, batch_size=BATCH)), expected)
    check(list(dataset.batch(BATCH, collate_fn=tfr.collate)), expected)
    if short is None:
        dataset.set_epoch(0)
        check(list(dataset.with_epoch_size(203).batch(BATCH)), expected[:203])


def test_fixed_length_records_and_an_error_in_a_later_batch_of_a_chunk(tmp_path):
    pixels = PIXELS // 2
    pixels[100, 7] = 200
    pixels.tofile(tmp_path / "fixed")
    dataset = tfr.FixedLengthDataset(tmp_path / "fixed", {"x": tfr.Raw("uint8", SIZE, to="int8")}, batch_size=BATCH)
    batches = []
    with pytest.raises(tfr.DataError, match="record 100"):
        batches.extend(dataset)
    check(batches, pixels[:96].astype(np.int8))


@pytest.mark.parametrize("length", [300, 2048])
def test_packed_rows_are_the_same_in_large_batches_as_one_by_one(tmp_path, length):
    sizes = np.random.default_rng(0).integers(1, 700, 600)
    files = tfr.write_shards(tmp_path / "a", ({"t": np.arange(1, size + 1)} for size in sizes))
    rows = tfr.TFRecordDataset(files, {"t": tfr.VarLen("int64")}).pack(length)
    singles = list(rows)
    tokens = torch.cat([row["t"] for row in singles])
    assert torch.equal(tokens[tokens > 0], torch.cat([torch.arange(1, size + 1) for size in sizes]))
    for batches in rows.batch(30), DataLoader(rows, batch_size=30), rows.map(dict).batch(30):
        found = list(batches)
        for name in "t", "segment_ids", "positions":
            assert torch.equal(torch.cat([batch[name] for batch in found]), torch.stack([row[name] for row in singles]))
