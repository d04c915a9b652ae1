"""Ways of using a dataset that must not go wrong in silence."""

import copy
import itertools
import time
import warnings

import pytest
from torch.utils.data import ChainDataset, DataLoader

import torch_tfrecord as tfr
from tests.support import ids, open_numbered, write_numbered


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [250] * 4)


@pytest.mark.parametrize("loader", [DataLoader, tfr.DataLoader])
def test_batching_twice_is_refused(files, loader):
    dataset = open_numbered(files, batch_size=8)
    with pytest.raises(ValueError, match=r"DataLoader\(dataset, batch_size=None\)"):
        next(iter(loader(dataset)))
    assert next(iter(loader(dataset, batch_size=None)))["id"].shape == (8,)
    assert next(iter(loader(dataset, collate_fn=lambda batches: batches[0])))["id"].shape == (8,)


@pytest.mark.parametrize(("name", "option"), [("_key", {"with_keys": True}), ("_valid", {"remainder": "mask"})])
def test_a_stored_feature_is_not_overwritten_by_an_option(tmp_path, name, option):
    files = tfr.write_shards(tmp_path / "a", [{name: 7, "id": 0}])
    with pytest.raises(ValueError, match=f'adds "{name}", and would overwrite'):
        tfr.TFRecordDataset(files, **option)
    assert [list(sample) for sample in tfr.TFRecordDataset(files, {"id": "int64"}, **option)] == [["id", name]]


def test_an_option_cannot_be_assigned_but_a_subclass_keeps_its_names(files):
    with pytest.raises(AttributeError, match="another dataset with transform="):
        open_numbered(files).transform = dict
    mine = type("Mine", (tfr.TFRecordDataset,), {})(files)
    mine.transform = dict
    assert mine.transform is dict


def test_a_copy_has_a_separate_epoch(files):
    dataset = open_numbered(files, min_after_dequeue=20)
    copy.copy(dataset).set_epoch(6)
    assert ids(dataset) != ids(dataset)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["ours", "torchdata"])
def test_a_later_epoch_follows_only_a_state_with_no_batch_left(files, kind, workers):
    loader = (
        tfr.DataLoader if kind == "ours" else pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    )

    def in_epoch(epoch, state=None):
        made = loader(open_numbered(files, min_after_dequeue=20), batch_size=100, num_workers=workers)
        if state:
            made.load_state_dict(state)
        made.dataset.set_epoch(epoch)
        return made

    first = in_epoch(0)
    states = [first.state_dict() for _ in first]
    with pytest.raises(ValueError, match=r"before the end of epoch 0, but set_epoch\(1\)"):
        list(in_epoch(1, states[5]))
    assert ids(in_epoch(1, states[-1])) == ids(in_epoch(1, first.state_dict())) == ids(in_epoch(1))


def test_a_later_epoch_of_an_endless_dataset_follows_any_state(files):
    first, resumed = (tfr.DataLoader(open_numbered(files, min_after_dequeue=20, num_epochs=None), 10) for _ in range(2))
    first.set_epoch(0)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    for loader in first, resumed:
        loader.set_epoch(1)
    assert ids(itertools.islice(resumed, 5)) == ids(itertools.islice(first, 5))


def test_persistent_workers_agree_on_the_epoch_of_a_dataset_that_only_some_had_reached(files):
    head, dataset = open_numbered(files, epoch_size=40), open_numbered(files, min_after_dequeue=20)
    loader = DataLoader(ChainDataset([head, dataset]), batch_size=10, num_workers=2, persistent_workers=True)
    next(iter(loader))
    time.sleep(0.3)  # for the first worker to read ahead into the second dataset
    dataset.set_epoch(3)
    assert sorted(ids(loader)[40:]) == list(range(1000))


def test_a_peek_on_one_rank_leaves_a_mix_in_step(files):
    def mixed(rank):
        whole = open_numbered(files, rank=rank, world_size=2)
        return tfr.mix([whole.subset(0, 0.5), whole.subset(0.5, 1)], [1, 1], epoch_size=80, by_rank=False)

    ranks, series = [mixed(0), mixed(1)], set()
    next(iter(ranks[0]))
    for _ in range(6):
        first, second = (tuple(number < 500 for number in ids(rank)) for rank in ranks)
        assert first == second
        series.add(first)
    assert len(series) == 6


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_short_shuffled_epochs_come_to_every_record_before_any_repeats(files, world_size, sets_epoch):
    seen = []
    for rank in range(world_size):
        dataset = open_numbered(files, min_after_dequeue=20, epoch_size=100, rank=rank, world_size=world_size)
        for epoch in range(10):
            if sets_epoch:
                dataset.set_epoch(epoch)
            seen += ids(dataset)
    assert sorted(seen) == list(range(1000))


def test_a_state_taken_at_damage_loads_after_the_folder_has_moved(tmp_path):
    (path,) = tfr.write_shards(tmp_path / "old" / "a", ({"id": number} for number in range(100)))
    with open(path, "r+b") as file:
        file.seek(31 * 10 + 2)
        file.write(b"\xff")

    def reader(folder):
        return iter(tfr.TFRecordDataset(tmp_path / folder, on_error="skip", batch_size=10, filter=bool))

    with warnings.catch_warnings(action="ignore"):
        first = reader("old")
        batches, states = zip(*((batch, first.state_dict()) for batch in first), strict=True)
        (tmp_path / "old").rename(tmp_path / "new")
        for done, state in enumerate(states, 1):
            second = reader("new")
            second.load_state_dict(state)
            assert ids(second) == ids(batches[done:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda files: tfr.TFRecordDataset(files, shuffle=True), "pass min_after_dequeue="),
        (lambda files: tfr.CSVDataset(files, sep=","), "delimiter"),
        (lambda files: tfr.TFRecordDataset(files)[0], "indexed"),
        (lambda files: tfr.TFRecordDataset(None), "files must"),
        (lambda files: tfr.TFRecordDataset(files, shuffle_files="no"), "True or False"),
    ],
)
def test_a_mistake_names_the_fix(files, mistake, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        mistake(files)


def test_mistakes_with_stored_arrays_name_the_fix(tmp_path):
    (path,) = tfr.write_shards(tmp_path / "a", [{"b": b"ab", "x": [0.5, 1.5]}] * 9)
    with pytest.raises(tfr.FeatureError, match=r'Raw\("uint8", \(2,\)\)'):
        list(tfr.TFRecordDataset(path, {"b": tfr.Fixed("uint8", 2)}))
    with pytest.raises(tfr.FeatureError, match=r'Fixed\("float32", \(2,\)\)'):
        list(tfr.TFRecordDataset(path, {"x": tfr.Raw("float32", 2)}))
    with pytest.raises(tfr.DataError, match="an index, not data"):
        tfr.TFRecordDataset(tmp_path / "a.index.json")


def test_a_skipped_record_does_not_advise_skipping(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n3\n4,5\n6,7\n")
    with pytest.warns(UserWarning, match="Skipped: .*expected 2 fields") as caught:
        list(tfr.CSVDataset(tmp_path / "a.csv", on_error="skip"))
    assert "on_error" not in str(caught[0].message)


def test_parse_is_a_switch_and_not_a_parser(files):
    with pytest.raises(TypeError, match="parse must be True or False"):
        tfr.TFRecordDataset(files, parse=bytes.decode)
