"""Real DataLoader workers."""

import gc
import os
import pickle
import warnings

import psutil
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

import torch_tfrecord as tfr
from tests.support import FORMATS, ids, open_numbered, steps, write_numbered
from torch_tfrecord.reading import buffer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def either_way(way, files, size, workers, *, format="tfrecord", loader=None, **options):
    dataset = open_numbered(files, format, batch_size=size if way == "batches" else None, **options)
    return DataLoader(dataset, None if way == "batches" else size, num_workers=workers, **loader or {})


both_ways = pytest.mark.parametrize("way", ["samples", "batches"])


@both_ways
@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("scan", [None, False])
def test_one_file_gives_each_record_once(tmp_path, way, workers, compression, scan):
    files = write_numbered(tmp_path, [100], compression=compression)
    assert sorted(ids(either_way(way, files, 8, workers, scan=scan))) == list(range(100))


@pytest.mark.parametrize("format", FORMATS)
def test_both_ways_in_give_the_same_batches(tmp_path, format):
    files = write_numbered(tmp_path, [70, 0, 3, 130], format)
    first, second = (
        list(either_way(way, files, 16, 3, format=format, min_after_dequeue=20)) for way in ("samples", "batches")
    )
    assert steps(first) == steps(second)
    assert sorted(ids(first)) == list(range(203))
    assert {type(batch) for batch in first + second} == {dict}


@both_ways
@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_loaders_length_is_what_arrives(tmp_path, way, workers, drop_last):
    dropping = {"drop_last": drop_last} if way == "batches" else {"loader": {"drop_last": drop_last}}
    loader = either_way(way, write_numbered(tmp_path, [100]), 32, workers, **dropping)
    assert len(loader) == 4 - drop_last
    assert [len(step) for step in steps(loader)] == [32, 32, 32, 4][: len(loader)]


def three_epochs(files, call_set_epoch, workers=2, way="samples", **loader):
    loader = either_way(way, files, 10, workers, min_after_dequeue=20, loader=loader)
    orders = []
    for epoch in range(3):
        if call_set_epoch:
            loader.dataset.set_epoch(epoch)
        orders.append(tuple(ids(loader)))
    return orders


@pytest.mark.parametrize("call_set_epoch", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_has_a_new_order_and_a_rerun_repeats_them(tmp_path, call_set_epoch, workers):
    files = write_numbered(tmp_path, [50, 50])
    orders = three_epochs(files, call_set_epoch, workers)
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(range(100)) for order in orders)
    assert three_epochs(files, call_set_epoch, workers, persistent_workers=workers > 0) == orders


@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_repeats_an_epoch_exactly(tmp_path, persistent):
    files = write_numbered(tmp_path, [50, 50])
    orders = three_epochs(files, True)
    loader = either_way("samples", files, 10, 2, min_after_dequeue=20, loader={"persistent_workers": persistent})
    for epoch in 2, 0, 0, 1:
        loader.dataset.set_epoch(epoch)
        assert tuple(ids(loader)) == orders[epoch]
    assert tuple(ids(loader)) == orders[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@both_ways
def test_every_start_method_gives_the_same_epochs(tmp_path, method, way):
    files, call_set_epoch = write_numbered(tmp_path, [50, 50]), way == "samples"
    orders = three_epochs(files, call_set_epoch, way=way, multiprocessing_context=method, persistent_workers=True)
    assert orders == three_epochs(files, call_set_epoch, multiprocessing_context="fork")


@pytest.mark.slow
def test_every_kind_of_dataset_reaches_new_spawned_workers_each_epoch(tmp_path):
    files = {}
    for format in FORMATS:
        (tmp_path / format).mkdir()
        files[format] = write_numbered(tmp_path / format, [30, 9], format, "gzip" if format == "csv" else None)

    def chain():
        options = {"min_after_dequeue": 5, "batch_size": 4, "threads": 1}
        datasets = [open_numbered(files[format], format, **options) for format in FORMATS]
        return ChainDataset([*datasets, datasets[0].subset(0.5, 1), tfr.mix(datasets, [1, 1, 1, 1])])

    spawned, local = DataLoader(chain(), None, num_workers=1, multiprocessing_context="spawn"), chain()
    orders = [ids(spawned), ids(spawned)]
    assert orders == [ids(local), ids(local)]
    assert orders[0] != orders[1]


def test_a_pickled_dataset_counts_its_epochs_separately(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [60]), min_after_dequeue=9)
    dataset.set_epoch(3)
    unpickled, third = pickle.loads(pickle.dumps(dataset)), ids(dataset)
    dataset.set_epoch(4)
    assert ids(DataLoader(unpickled, 8, num_workers=1)) == third != ids(dataset)


@both_ways
def test_a_workers_error_keeps_its_class_and_its_place(tmp_path, way):
    files = write_numbered(tmp_path, [40, 40])
    data = bytearray((tmp_path / "part-001").read_bytes())
    data[-6] ^= 1
    (tmp_path / "part-001").write_bytes(data)
    batches = iter(either_way(way, files, 8, 2))
    with pytest.raises(tfr.CorruptRecordError, match=r"part-001, record 39 \(byte \d+\)"):
        list(batches)
    batches._shutdown_workers()  # left to the garbage collector, this waits five seconds a worker


def test_a_refusal_does_not_kill_persistent_workers(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [10]), scan=False, rank=0, world_size=2)
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="epoch_size="):
            list(loader)
    loader._iterator._shutdown_workers()


@both_ways
def test_batches_that_are_kept_stay_intact_and_hold_few_descriptors(tmp_path, way):
    samples = ({f"f{k}": torch.full((2000,), i) for k in range(10)} for i in range(80))
    dataset = tfr.TFRecordDataset(
        tfr.write_shards(tmp_path / "wide", samples), batch_size=4 if way == "batches" else None
    )
    before = psutil.Process().num_fds()
    kept = list(DataLoader(dataset, None if way == "batches" else 4, num_workers=2))
    assert psutil.Process().num_fds() - before <= len(kept) + 10
    assert sorted(row.unique().item() for batch in kept for row in batch["f9"]) == list(range(80))


def test_a_thousand_datasets_hold_few_descriptors(tmp_path):
    whole, before = open_numbered(write_numbered(tmp_path, [1000], "fixed"), "fixed"), psutil.Process().num_fds()
    parts = [whole.subset(i / 1000, (i + 1) / 1000) for i in range(1000)]
    assert psutil.Process().num_fds() - before < 50
    assert ids(DataLoader(ChainDataset(parts), 100, num_workers=1)) == list(range(1000))


@pytest.fixture
def heavy(tmp_path):
    """40 MB in records of 10 kB."""
    (tmp_path / "heavy").write_bytes(os.urandom(10_000) * 4000)
    return lambda **options: tfr.FixedLengthDataset(tmp_path / "heavy", {"x": tfr.Raw("uint8", (10_000,))}, **options)


def test_memory_stays_flat_over_epochs(heavy):
    loader, sizes = DataLoader(heavy(min_after_dequeue=2000), 50), []
    gc.disable()  # a cycle that holds a buffer would otherwise be hidden by luck
    try:
        for _ in range(7):
            assert sum(len(batch["x"]) for batch in loader) == 4000
            sizes.append(psutil.Process().memory_info().rss)
    finally:
        gc.enable()
    assert sizes[-1] - sizes[1] < 25e6  # five leaked buffers would be 100 MB


def test_a_buffer_that_passes_the_limit_warns_once(heavy, monkeypatch):
    assert buffer.WARNING_BYTES == 2 * 2**30
    monkeypatch.setattr(buffer, "WARNING_BYTES", 15 * 10**6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(heavy(min_after_dequeue=500, batch_size=100))
        assert not caught
        list(heavy(min_after_dequeue=2000, batch_size=100))
    (warning,) = caught
    assert "2 GiB" in str(warning.message)
    assert "min_after_dequeue=2000" in str(warning.message)
