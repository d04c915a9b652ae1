"""Over many epochs every record gets its turn, wherever it is stored and however early each epoch stops."""

import gzip
import itertools
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.stages import chains
from tests.support import ids, open_numbered, worker_iterator, write_numbered
from torch_tfrecord.storage.streams import Opener

pytestmark = pytest.mark.slow
EPOCHS = 40


class Case(NamedTuple):
    sizes: list
    compressed: bool
    counted: bool
    shuffling: dict
    steps: list
    ending: str
    ranks: int
    workers: int
    sets_epoch: bool

    @staticmethod
    def from_seed(seed):
        draw = random.Random(seed)
        names = [*draw.sample(["noise", "filter", "flat_map", "shuffle"], draw.randint(0, 2))]
        names += [draw.choice(some) for some in (["pack", "best fit"], ["batch", "bucket"]) if draw.random() < 0.3]
        shuffling = [{}, {}, {"min_after_dequeue": 6}, {"min_after_dequeue": 400}, {"shuffle_files": True}]
        shuffling += [{"min_after_dequeue": 6, "shuffle_files": False}]
        return Case(
            sizes=draw.choice([[240], [60] * 4, [50, 70, 0, 55, 65], [12] * 20]),
            compressed=draw.random() < 0.5,
            counted=draw.random() < 0.6,
            shuffling=draw.choice(shuffling),
            steps=[chains.Step(name, draw.randint(2, 4)) for name in names],
            ending=draw.choice(["size", "size", "mix", "even mix", "endless"]),
            ranks=draw.randint(1, 3),
            workers=draw.randint(1, 2),
            sets_epoch=draw.random() < 0.5,
        )


def write(folder, sizes, compressed):
    files = chains.write_tokens(folder, sizes)
    for path in Path(folder).glob("part-*") if compressed else ():
        path.write_bytes(gzip.compress(path.read_bytes()))
    return files


@pytest.mark.parametrize("seed", range(40))
def test_short_epochs_give_every_record_and_about_equally_often(tmp_path, seed):
    """Each epoch takes a quarter of the items. Every token in the data is different, so tokens are counted."""
    case = Case.from_seed(seed)
    files, other = write(tmp_path, case.sizes, case.compressed), chains.write_tokens(tmp_path, [240], 1000, "other")

    def chain(files, **options):
        dataset = tfr.TFRecordDataset(files, chains.SPECS, scan=case.counted, seed=seed, **case.shuffling | options)
        return chains.build(dataset, case.steps)

    def short(rank):
        place = {"rank": rank, "world_size": case.ranks}
        if case.ending == "endless":
            return chain(files, num_epochs=None, **place)
        if case.ending == "size":
            return chain(files, **place).with_epoch_size(quarter)
        weights = [1, 1] if case.ending == "mix" else None
        return tfr.mix([chain(files, **place), chain(other, **place)], weights, epoch_size=1).with_epoch_size(
            2 * quarter
        )

    quarter = -(-sum(1 for _ in chain(files)) // 4)
    steps = -(-quarter // (case.ranks * case.workers)) if case.ending == "endless" else None
    ranks, times = list(map(short, range(case.ranks))), Counter()
    for epoch, own in itertools.product(range(EPOCHS), ranks):
        if case.sets_epoch:
            own.set_epoch(epoch)
        for worker in range(case.workers):
            times.update(
                chains.all_tokens(chains.plain(itertools.islice(worker_iterator(own, worker, case.workers), steps)))
            )
    counts = [times[token] for token in itertools.chain.from_iterable(chains.model(range(240), case.steps))]
    assert_even(counts)


def assert_even(counts, tolerance=0.45):
    """Single records vary as chance has it. No tenth of the data, in the order of the files, may stand out."""
    mean = sum(counts) / len(counts)
    tenths = [counts[len(counts) * at // 10 : len(counts) * (at + 1) // 10] for at in range(10)]
    assert min(counts) > 0
    assert max(counts) < 3 * mean
    assert [sum(tenth) / len(tenth) for tenth in tenths] == pytest.approx([mean] * 10, rel=tolerance)


def over_epochs(ranks, numbers, workers=1, sets_epoch=True):
    times = Counter()
    for epoch, own in itertools.product(range(EPOCHS), ranks):
        if sets_epoch:
            own.set_epoch(epoch)
        for worker in range(workers):
            times.update(ids(worker_iterator(own, worker, workers)))
    return [times[number] for number in numbers]


@pytest.fixture(params=["plain", "gzip", "uncounted", "uncounted gzip"])
def read(request, tmp_path):
    files = write_numbered(tmp_path, [250] * 8, compression="gzip" if "gzip" in request.param else None)
    return lambda **options: open_numbered(files, scan="uncounted" not in request.param, **options)


@pytest.mark.parametrize("slots", [0, 50])
def test_shards_that_are_a_tenth_of_a_mix(read, tmp_path, slots):
    large = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "large", [{"id": -1}] * 100))
    mixed = tfr.mix([read(min_after_dequeue=slots), large], [1, 9], epoch_size=4000).batch(500)
    assert_even(over_epochs([mixed], range(2000)))


@pytest.mark.parametrize(("ranks", "workers"), [(4, 1), (1, 2)])
def test_a_filter_of_sorted_records_with_its_true_count(read, ranks, workers):
    def kept(rank):
        return read(rank=rank, world_size=ranks).filter(lambda sample: sample["id"] < 1000)

    sized = [kept(rank).with_epoch_size(1000) for rank in range(ranks)]
    assert_even(over_epochs(sized, range(1000), workers))


@pytest.mark.parametrize(
    "keep",
    [
        lambda chain: chain.filter(lambda sample: 700 <= sample["id"] < 1000),
        lambda chain: chain.flat_map(lambda sample: [sample] * int(700 <= sample["id"] < 1000)),
    ],
)
def test_the_records_after_a_long_dropped_stretch_are_not_favoured(read, keep, request):
    """With no search they would come three times as often as the mean. Shards with no offsets allow fewer tries."""
    tolerance = 0.45 if request.node.callspec.params["read"] == "plain" else 0.8
    assert_even(over_epochs([keep(read()).with_epoch_size(100)], range(700, 1000)), tolerance)


@pytest.mark.parametrize("slots", [0, 50])
def test_workers_with_no_batch_in_an_epoch_do_not_keep_their_records(read, slots):
    sized = read(min_after_dequeue=slots).flat_map(lambda sample: [sample]).with_epoch_size(500).batch(250)
    assert_even(over_epochs([sized], range(2000), workers=4, sets_epoch=False))


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("slots", [0, 50])
def test_small_uncounted_shards_are_not_favoured_over_a_large_one(tmp_path, ranks, slots):
    files, options = write_numbered(tmp_path, [1400, 200, 0, 200, 200]), {"scan": False, "min_after_dequeue": slots}
    sized = [open_numbered(files, rank=rank, world_size=ranks, epoch_size=500, **options) for rank in range(ranks)]
    assert_even(over_epochs(sized, range(2000), sets_epoch=False))


@pytest.mark.parametrize("readers", [2, 3, 7, 30])
def test_uncounted_shards_that_are_divided_by_size_give_each_record_once_in_a_pass(tmp_path, readers):
    """A record's noise tells its pass."""
    files, passes = write_numbered(tmp_path, [90, 0, 3, 20, 1], compression="gzip"), []
    for ranks in 1, readers:
        place = {"world_size": ranks, "num_epochs": None, "scan": False, "shuffle_files": True}
        streams = [open_numbered(files, rank=rank, **place).map(chains.with_noise, rng=True) for rank in range(ranks)]
        for stream in streams:
            stream.set_epoch(3)
        passes.append([int(one["noise"]) for stream in streams for one in itertools.islice(stream, 114)])
    first_pass, everything = passes
    assert len(set(everything)) == len(everything)
    assert set(first_pass) <= set(everything)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda dataset: [next(iter(dataset)), dataset][1],
        lambda dataset: dataset.batch(64, drop_last=True),
    ],
    ids=["a peek", "drop_last"],
)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_epochs_that_divide_the_records_fall_into_no_rhythm(tmp_path, spoil, compression):
    dataset = open_numbered(write_numbered(tmp_path, [2000], compression=compression), epoch_size=500)
    assert len({number for _ in range(EPOCHS) for number in ids(spoil(dataset))}) == 2000


def test_a_filter_after_a_mix_looks_for_its_start_too(tmp_path):
    whole = open_numbered(write_numbered(tmp_path, [2000]))
    kept = tfr.mix([whole, whole], [1, 1], epoch_size=1).filter(lambda sample: 700 <= sample["id"] < 1000)
    assert_even(over_epochs([kept.with_epoch_size(200)], range(700, 1000)))


@pytest.mark.parametrize("sizes", [[2000], [250] * 8])
def test_the_search_for_a_start_opens_each_compressed_shard_about_once(tmp_path, monkeypatch, sizes):
    files, opened, open_shard = write_numbered(tmp_path, sizes, compression="gzip"), [], Opener.open
    kept = open_numbered(files, threads=0).filter(lambda sample: sample["id"] < 20).with_epoch_size(5)
    monkeypatch.setattr("torch_tfrecord.reading.open_shards.INFLATES_NATIVELY", False)  # so that openings can be seen
    monkeypatch.setattr(Opener, "open", lambda *arguments: opened.append(1) or open_shard(*arguments))
    for _ in range(10):
        opened.clear()
        assert len(list(kept)) == 5
        assert 0 < len(opened) <= 3 * len(sizes)


def test_a_short_unshuffled_epoch_stays_in_the_order_of_the_files(read):
    even = read().filter(lambda sample: sample["id"] % 2 == 0).with_epoch_size(600)
    firsts = set()
    for _ in range(5):
        first, *_ = order = ids(even)
        assert order == [(first + 2 * place) % 2000 for place in range(600)]
        firsts.add(first)
    assert len(firsts) == 5


def test_real_workers_agree_on_their_turns_after_a_peek(read):
    endless = read(num_epochs=None, min_after_dequeue=5, shuffle_files=False, batch_size=50)
    next(iter(endless))
    for _ in range(2):
        assert len(set(ids(itertools.islice(DataLoader(endless, None, num_workers=2), 2)))) == 100
