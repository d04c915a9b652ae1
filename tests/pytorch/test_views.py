"""subset() and indexed()."""

import pickle
import random

import pytest
from torch.utils.data import DataLoader, DistributedSampler, random_split

import torch_tfrecord as tfr
from tests.support import FORMATS, ids, open_numbered, write_numbered


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_split_of_one_file_is_disjoint_complete_and_of_exact_lengths(tmp_path, format, compression):
    dataset = open_numbered(write_numbered(tmp_path, [1000], format, compression), format, min_after_dequeue=30)
    train, validation = dataset.subset(0, 0.9), dataset.subset(0.9, 1)
    assert (len(train), len(validation), len(dataset)) == (900, 100, 1000)
    assert sorted(ids(train)) == list(range(900))
    assert sorted(ids(DataLoader(validation, 8, num_workers=2))) == list(range(900, 1000))


def test_subsets_nest_across_shards_and_split_by_rank(tmp_path):
    files = write_numbered(tmp_path, [13, 0, 50, 37])
    for rank in range(2):
        part = open_numbered(files, rank=rank, world_size=2).subset(0.1, 0.9).subset(0.5, 1)
        assert ids(part) == list(range(50 + 20 * rank, 70 + 20 * rank))
    assert list(open_numbered(files, min_after_dequeue=3).subset(0.5, 0.5)) == []


@pytest.mark.parametrize("bounds", [(0, 90), (0.5, 0.2), (-0.1, 1), (0, float("nan"))])
def test_subset_takes_fractions(tmp_path, bounds):
    with pytest.raises(ValueError, match="fractions"):
        open_numbered(write_numbered(tmp_path, [4])).subset(*bounds)


def test_views_need_counts(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [4]), scan=False)
    for view in dataset.indexed, lambda: dataset.subset(0, 1):
        with pytest.raises(TypeError, match="scan=True"):
            view()


@pytest.mark.parametrize("format", FORMATS)
def test_sample_i_is_record_i(tmp_path, format):
    dataset = open_numbered(write_numbered(tmp_path, [700, 0, 1, 299], format), format, min_after_dequeue=9)
    view, places = dataset.indexed(), random.Random(0).sample(range(1000), 1000)
    assert len(view) == 1000
    assert ids(DataLoader(view, 50, sampler=places)) == places
    assert ids([view[-1], pickle.loads(pickle.dumps(view))[700], dataset.subset(0.25, 1).indexed()[0]]) == [
        999,
        700,
        250,
    ]
    with pytest.raises(IndexError):
        view[1000]


def test_an_indexed_view_of_written_shards_serves_distributed_sampler(tmp_path):
    view = tfr.TFRecordDataset(
        tfr.write_shards(tmp_path / "a", ({"id": i, "x": [i] * (i % 3)} for i in range(300)), records_per_shard=128)
    ).indexed()
    for rank in range(2):
        sampler = DistributedSampler(view, 2, rank)
        batches = list(DataLoader(view, 16, sampler=sampler, num_workers=2))
        assert ids(batches) == list(sampler)
        assert all(batch["x_length"].equal(batch["id"] % 3) for batch in batches)


def test_random_split_takes_an_indexed_view(tmp_path):
    parts = random_split(open_numbered(write_numbered(tmp_path, [30, 20])).indexed(), [40, 10])
    assert [ids(DataLoader(part, 8)) for part in parts] == [part.indices for part in parts]


def test_a_damaged_record_fails_alone(tmp_path):
    files = write_numbered(tmp_path, [50])
    data = bytearray((tmp_path / "part-000").read_bytes())
    data[14] ^= 1
    (tmp_path / "part-000").write_bytes(data)
    view = open_numbered(files).indexed()
    assert ids(view[place] for place in range(1, 50)) == list(range(1, 50))
    with pytest.raises(tfr.CorruptRecordError, match="part-000, record 0"):
        view[0]


def test_what_indexed_cannot_do_is_refused(tmp_path):
    with pytest.raises(tfr.DataError, match=r"compressed.*Store it plain"):
        open_numbered(write_numbered(tmp_path, [4], compression="gzip")).indexed()
    with pytest.raises(ValueError, match="cannot apply filter="):
        open_numbered(write_numbered(tmp_path, [4]), filter=bool).indexed()
