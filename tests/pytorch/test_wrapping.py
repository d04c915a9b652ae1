"""A dataset that is wrapped, nested or subclassed gives all its records, or says what to pass."""

import itertools
import os
import subprocess
import sys
import types
import warnings
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.support import ids, open_numbered, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [50] * 4)


class Yielding(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return self.function()


def test_a_map_style_dataset_reads_all_of_one_for_each_item(files):
    dataset = open_numbered(files)

    class Counts(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return len(ids(dataset))

    assert list(DataLoader(Counts(), None, num_workers=2)) == [200] * 4


@pytest.mark.parametrize("loader", [DataLoader, tfr.DataLoader])
@pytest.mark.parametrize("size", [None, 64])
def test_a_collate_fn_reads_all_of_another_dataset(files, loader, size):
    inner, outer = open_numbered(files), open_numbered(files, epoch_size=3 if size is None else 150)
    assert list(loader(outer, size, num_workers=2, collate_fn=lambda _: len(ids(inner)))) == [200] * 3


@pytest.mark.parametrize("threads", [0, 1])
def test_a_flat_map_reads_all_of_a_dataset_that_it_makes(files, threads):
    names = open_numbered(files, epoch_size=4, threads=threads)
    records = names.flat_map(lambda sample: open_numbered(f"{files[:-1]}{int(sample['id']) % 4:03}"))
    assert len(ids(DataLoader(records.map(dict), 10, num_workers=2))) == 200


def in_each_worker(files, **options):
    """Each worker reads two files that no other does."""

    def read():
        yield from open_numbered([f"{files[:-1]}{shard:03}" for shard in range(get_worker_info().id, 4, 2)], **options)

    return sorted(ids(DataLoader(Yielding(read), None, num_workers=2)))


def test_a_dataset_that_is_made_in_a_worker_must_say_whether_to_split(files):
    assert in_each_worker(files, split_workers=False) == list(range(200))
    assert len(in_each_worker(files, split_workers=True)) == 100
    with pytest.raises(ValueError, match="split_workers=False"):
        in_each_worker(files)


def test_workers_that_set_epochs_themselves_do_not_move_each_other(files):
    datasets = [open_numbered(files, min_after_dequeue=5).subset(*part) for part in ((0, 0.1), (0.1, 0.3))]

    def repeat():
        for epoch in range(40):
            for dataset in datasets:
                dataset.set_epoch(epoch)
            for dataset in datasets:
                yield from dataset

    assert Counter(ids(DataLoader(Yielding(repeat), 2, num_workers=3))) == dict.fromkeys(range(60), 40)


def test_a_wrapper_that_torchdata_would_replay_in_the_wrong_order_is_refused(files):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    class Subclass(tfr.TFRecordDataset):
        def __iter__(self):
            yield from super().__iter__()

    dataset = open_numbered(files, min_after_dequeue=20)
    for wrapped in Yielding(lambda: (sample for sample in dataset)), Subclass(files, min_after_dequeue=20):
        with pytest.raises(ValueError, match=r"Call set_epoch\(\) before each epoch"):
            list(loaders.StatefulDataLoader(wrapped, 10))
    assert len(ids(loaders.StatefulDataLoader(dataset, 10))) == 200
    wrapped.set_epoch(1)
    for exact in lambda: wrapped, lambda: Subclass(files, min_after_dequeue=20, num_epochs=None):
        first, second = (loaders.StatefulDataLoader(exact(), 10) for _ in range(2))
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert ids(itertools.islice(second, 30)) == ids(itertools.islice(batches, 30))


def test_a_subclass_is_not_passed_over_in_silence(files):
    subclass = type("Mine", (tfr.TFRecordDataset,), {"__iter__": lambda self: iter(())})(files)
    for use in lambda: subclass.map(dict), lambda: tfr.DataLoader(subclass), lambda: tfr.mix([subclass], [1]):
        with pytest.raises(TypeError, match="Mine's own __iter__"):
            use()


@pytest.mark.parametrize(("workers", "size", "ranks"), [(2, 16, 1), (3, 7, 1), (2, 9, 3)])
def test_the_length_of_a_sum_is_exact(files, workers, size, ranks):
    seen = set()
    for rank in range(ranks):
        whole = open_numbered(files, rank=rank, world_size=ranks, remainder="pad")
        total = whole.subset(0, 0.1) + whole.subset(0.1, 0.53) + whole.subset(0.53, 1)
        batches = list(loader := DataLoader(total, size, num_workers=workers))
        assert (len(batches), len(ids(batches))) == (len(loader), len(total))
        seen |= set(ids(batches))
    assert seen == set(range(200))


def test_an_iterator_that_a_loader_has_used_gives_samples_again(files):
    iterator = iter(open_numbered(files))
    assert ids(itertools.islice(DataLoader(Yielding(lambda: iterator), 8), 2)) == list(range(16))
    assert isinstance(sample := next(iterator), tfr.Sample)
    assert ids([sample, *DataLoader(Yielding(lambda: iterator), 5)]) == list(range(16, 200))


@pytest.mark.parametrize(("spmd", "expected"), [(False, range(150, 200)), (True, range(100, 200))])
def test_xlas_runtime_gives_the_rank(files, monkeypatch, spmd, expected):
    answers = {"is_spmd": spmd, "global_ordinal": 3, "world_size": 4, "process_index": 1, "process_count": 2}
    runtime = types.SimpleNamespace(**{name: (lambda value=value: value) for name, value in answers.items()})
    monkeypatch.setitem(sys.modules, "torch_xla", types.SimpleNamespace(runtime=runtime))
    assert ids(open_numbered(files)) == list(expected)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_with_no_rank_are_refused(files, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(ValueError, match=f"{variable} is 4.*rank= and world_size="):
        iter(open_numbered(files))
    assert len(ids(open_numbered(files, rank=0, world_size=1))) == 200
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script that has not called srun
    assert len(ids(open_numbered(files))) == 200


def test_a_little_damage_does_not_end_a_short_filtered_epoch(tmp_path):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if n % 50 == 7 else f"{n}\n" for n in range(10_000)))
    options = {"on_error": "skip", "epoch_size": 200, "filter": lambda sample: sample["id"] % 60 == 0}
    with pytest.warns(UserWarning, match="[Ss]kipped"):
        assert len(ids(tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}, **options))) == 200


def test_a_renamed_fetcher_costs_only_the_shortcut(files):
    code = """
import sys
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch
renamed = type("_Renamed", (fetch._IterableDatasetFetcher,), {})
del fetch._IterableDatasetFetcher
from tests.support import ids, open_numbered
dataset = open_numbered(sys.argv[1])
iter(dataset)
fetch._IterableDatasetFetcher = renamed
loader = DataLoader(dataset, 16, num_workers=2)
assert sorted(ids(loader)) == list(range(200)) and len(list(loader)) == len(loader)
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code, files], cwd=ROOT, check=True)


def test_a_batch_size_that_cannot_be_seen_is_warned_of(files):
    dataset = open_numbered(files)

    def peeking():
        with warnings.catch_warnings(record=True, action="always") as caught:
            next(iter(dataset))
        return iter([str(warning.message) for warning in caught])

    (first, _) = DataLoader(Yielding(peeking), None, num_workers=2)
    assert "past len(loader)" in first


def test_a_small_dev_shm_is_enough_without_workers(files):
    mount = "mount -t tmpfs -o size=256k tmpfs /dev/shm"
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if sys.platform != "linux" or subprocess.run([*prefix, mount], capture_output=True).returncode:
        pytest.skip("this system gives no private mounts")
    code = "import sys; from tests.support import *; print(len(ids(open_numbered(sys.argv[1]).map(dict))))"
    command = [*prefix, f'{mount} && exec "$@"', "sh", sys.executable, "-c", code, files]
    assert subprocess.check_output(command, cwd=ROOT, env=os.environ, text=True) == "200\n"


def test_a_loader_that_only_collates_makes_no_samples(files, monkeypatch):
    from torch_tfrecord.tensors.sample import SampleColumns

    monkeypatch.delattr(SampleColumns, "samples")
    assert ids(DataLoader(open_numbered(files), 16)) == ids(tfr.DataLoader(open_numbered(files), 16)) == [*range(200)]
    with pytest.raises(AttributeError):
        list(DataLoader(open_numbered(files), 16, collate_fn=torch.utils.data.default_convert))


@pytest.mark.skipif(tfr.backend() != "native", reason="the reference back end has no native reader")
@pytest.mark.parametrize("format", ["tfrecord", "fixed", "csv"])
def test_plain_local_files_go_by_the_native_reader(tmp_path, monkeypatch, format):
    from torch_tfrecord.reading.cursor import Cursor

    dataset = open_numbered(write_numbered(tmp_path, [500] * 2, format), format, min_after_dequeue=20)
    by_cursor, read = [], Cursor.read

    def counting(cursor, limit):
        by_cursor.append(records := read(cursor, limit))
        return records

    monkeypatch.setattr(Cursor, "read", counting)
    assert sorted(ids(dataset)) == list(range(1000))
    assert sum(records.size for records in by_cursor if records) <= 2


def test_a_subclass_may_use_the_usual_private_names(files, tmp_path):
    names = ["_options", "_pipeline", "_text", "_read", "_world_size", "_rank", "_files", "_transform", "_epoch"]

    class Subclass(tfr.TFRecordDataset):
        def __init__(self):
            super().__init__(files)
            for name in names:
                setattr(self, name, "mine")

    mine, plain = Subclass(), tfr.TFRecordDataset(files)
    assert ids(tfr.DataLoader(mine.subset(0, 0.5), 4)) == ids(plain.subset(0, 0.5))
    assert ids(tfr.TFRecordDataset(tfr.write_shards(tmp_path / "copy" / "a", mine))) == ids(plain)
    assert (len(mine.indexed()), {getattr(mine, name) for name in names}) == (len(plain), {"mine"})
