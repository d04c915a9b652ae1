"""How well sorted data is mixed: 50,000 records stored one class to a file, a buffer of 1,000, and 8 readers."""

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import COMPRESS, worker_iterator


def classes_per_batch(files, ranks, workers, **options):
    """For each reader, the number of classes in each of its batches."""
    options |= {"min_after_dequeue": 1000, "batch_size": 128, "drop_last": True, "world_size": ranks}
    datasets = [tfr.FixedLengthDataset(files, {"y": tfr.Raw("uint8")}, rank=rank, **options) for rank in range(ranks)]
    return [
        [len(batch["y"].unique()) for batch in worker_iterator(dataset, worker, workers)]
        for dataset in datasets
        for worker in range(workers)
    ]


def write_classes(folder, record_bytes, compression=None):
    for label in range(10):
        (folder / f"class-{label}").write_bytes(COMPRESS[compression](bytes([label]) * record_bytes * 5000))
    return folder


@pytest.mark.parametrize(("record_bytes", "compression"), [(8, None), (8, "gzip"), (3073, None)])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 8), (2, 4), (8, 1)])
def test_a_batch_holds_eight_of_ten_classes_from_the_start(tmp_path, record_bytes, compression, ranks, workers):
    files = write_classes(tmp_path, record_bytes, compression)
    readers = classes_per_batch(files, ranks, workers, record_bytes=record_bytes)
    for path in files.iterdir():
        path.unlink()
    assert np.concatenate(readers).mean() >= 8
    assert np.mean([reader[:3] for reader in readers]) >= 8


def test_the_buffer_alone_does_not_mix_them(tmp_path):
    readers = classes_per_batch(write_classes(tmp_path, 8), 1, 8, record_bytes=8, shuffle_files=False)
    assert np.concatenate(readers).mean() < 3


@pytest.mark.parametrize(("record_bytes", "compression"), [(8, None), (8, "gzip"), (3073, None)])
@pytest.mark.parametrize("streams", [1, 4, 64])
def test_global_batches_are_as_well_mixed_as_batches_without_streams(tmp_path, record_bytes, compression, streams):
    def mixing(**options):
        """The classes in a batch, and how far their shares in 10 batches are from a tenth."""
        dataset = tfr.FixedLengthDataset(files, {"y": tfr.Raw("uint8")}, **reading)
        labels = np.array([batch["y"].numpy() for batch in tfr.DataLoader(dataset, 128, drop_last=True, **options)])
        shares = [np.bincount(some.ravel(), minlength=10) / some.size for some in np.split(labels, 39)]
        return np.mean([len(set(batch)) for batch in labels]), np.abs(np.array(shares) - 0.1).sum(1).mean() / 2

    files, reading = write_classes(tmp_path, record_bytes, compression), {"record_bytes": record_bytes}
    reading["min_after_dequeue"] = 1000
    (classes, distance), (usual_classes, usual_distance) = mixing(global_batch_size=128, streams=streams), mixing()
    for path in files.iterdir():
        path.unlink()
    assert classes >= usual_classes - 0.15
    assert distance <= usual_distance + 0.03
