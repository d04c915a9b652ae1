"""Which epoch an iteration is, and what is refused because it would repeat or lose records unseen."""

import itertools
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import torch_tfrecord as tfr
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered


@pytest.fixture
def read(tmp_path):
    files = chains.write_tokens(tmp_path, [60, 40])
    return lambda **options: tfr.TFRecordDataset(files, chains.SPECS, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: dataset.batch(10),
        lambda dataset: dataset.map(chains.with_noise, rng=True).shuffle(3).batch(10),
        lambda dataset: tfr.mix([dataset], [1]).batch(10),
        lambda dataset: dataset.subset(0, 0.5).batch(10),
    ],
)
def test_a_chain_that_is_made_in_each_epoch_goes_on_as_one_that_was_made_once(read, make, workers):
    dataset, once = read(min_after_dequeue=9), make(read(min_after_dequeue=9))
    anew = [chains.plain(DataLoader(make(dataset), None, num_workers=workers)) for _ in range(3)]
    assert anew == [chains.plain(DataLoader(once, None, num_workers=workers)) for _ in range(3)]
    assert anew[0] != anew[1] != anew[2]


def test_a_chain_that_a_persistent_worker_makes_follows_set_epoch(read):
    class Batches(IterableDataset):
        def __iter__(self):
            return iter(dataset.batch(10))

    dataset = read(min_after_dequeue=9)
    loader = DataLoader(Batches(), None, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert ids(loader) == ids(dataset)


def test_chains_that_were_made_before_either_ran_stay_in_step(read):
    dataset = read(min_after_dequeue=9)
    first, second = dataset.batch(10), dataset.map(dict)
    for _ in range(3):
        assert ids(first) == ids(second) == ids(dataset)


def test_shuffle_turns_shuffle_files_on_unless_that_was_given(tmp_path):
    files = write_numbered(tmp_path, [1000] * 10)

    def classes_a_batch(chain):
        return np.mean([len({number // 1000 for number in step}) for step in steps(chain.batch(64))])

    assert ids(open_numbered(files).shuffle(200)) == ids(open_numbered(files, shuffle_files=True).shuffle(200))
    assert classes_a_batch(open_numbered(files).shuffle(200)) > 8
    assert classes_a_batch(tfr.mix([open_numbered(files)]).shuffle(200)) > 8
    assert classes_a_batch(open_numbered(files, shuffle_files=False).shuffle(200)) < 3
    assert ids(open_numbered(files).shuffle(0)) == list(range(10_000))


def test_random_specs_of_an_indexed_view_are_drawn_anew_until_an_epoch_is_set(tmp_path, read):
    image = np.random.default_rng(0).integers(0, 255, (3, 48, 48), np.uint8)
    files = tfr.write_shards(tmp_path / "image", [{"image": image}], features={"image": tfr.Image()})
    view = tfr.TFRecordDataset(files, {"image": tfr.RandomResizedCrop(8)}).indexed()

    def crops(seed):
        torch.manual_seed(seed)
        return [sample["image"].numpy().tobytes() for sample in (view[0], view[0], *view.__getitems__([0, 0]))]

    assert crops(1) == crops(1)
    assert len({*crops(1), *crops(2)}) == 8
    view.set_epoch(0)
    assert len({*crops(1), *crops(2)}) == 1
    before = torch.get_rng_state()
    assert read().indexed()[3]["id"] == 3
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("use", [len, iter, tfr.DataLoader, lambda dataset: list(DataLoader(dataset, num_workers=1))])
def test_unshuffled_records_that_do_not_divide_need_a_choice(read, use):
    with pytest.raises(ValueError, match=r'100 unshuffled .* 8 ranks.*"mask" repeats 4.*"keep".*"pad".*"drop"'):
        use(read(rank=7, world_size=8).map(dict))


def test_other_records_pad_as_they_must(read):
    place = {"rank": 7, "world_size": 8}
    shuffled = [read(min_after_dequeue=3, **place), read(**place).shuffle(3), read(shuffle_files=True, **place)]
    for chain in *shuffled, read(remainder="pad", **place), read(epoch_size=100, **place):
        assert len(chain) == len(ids(chain)) == 13
    assert ids(read(rank=3, world_size=4)) == list(range(75, 100))


@pytest.mark.parametrize(
    "make",
    [
        lambda read: read().filter(bool).with_epoch_size(100),
        lambda read: read().batch(5).with_epoch_size(20),
        lambda read: read(filter=bool, epoch_size=100),
        lambda read: read(epoch_size=101),
        lambda read: read(epoch_size=100, scan=False),
        lambda read: tfr.mix([read()], [1]),
        lambda read: tfr.mix([read()], epoch_size=100),
    ],
)
def test_a_mask_that_could_not_be_true_once_for_each_item_is_refused(read, make):
    with pytest.raises(ValueError, match='remainder="mask" marks each item as valid once'):
        make(lambda **options: read(remainder="mask", **options))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_records_that_stand_in_for_skipped_ones_are_not_valid(tmp_path):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if n == 3 else f"{n}\n" for n in range(20)))
    rows = tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}, on_error="skip", remainder="mask", epoch_size=20)
    assert [int(row["id"]) for row in rows if row["_valid"]] == [n for n in range(20) if n != 3]


@pytest.mark.parametrize("steps_taken", [None, 40])
@pytest.mark.parametrize("by_rank", [None, True])
def test_a_rare_part_gets_its_weight_without_set_epoch(tmp_path, by_rank, steps_taken):
    files = [tfr.write_shards(tmp_path / f"{n}", [{"id": n}] * count) for n, count in enumerate((796, 4))]
    parts = [tfr.TFRecordDataset(one, rank=0, world_size=8, batch_size=2, min_after_dequeue=9) for one in files]
    mixed = tfr.mix(parts, [99, 1], by_rank=by_rank)
    taken = [number for _ in range(100) for number in ids(itertools.islice(mixed, steps_taken))]
    assert np.mean(taken) == pytest.approx(0.01, rel=0.45)


def test_a_rare_unshuffled_part_moves_on_though_it_has_less_than_an_item_an_epoch(read, tmp_path):
    common = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [10], 1000, "common"), chains.SPECS)
    mixed = tfr.mix([read(), common], [1, 9], epoch_size=9)
    assert len({number for _ in range(200) for number in ids(mixed) if number < 1000}) > 70


@pytest.mark.parametrize("threads", [0, 2])
def test_an_endless_filter_that_keeps_one_stretch_is_not_taken_for_empty(tmp_path, threads):
    files = write_numbered(tmp_path, [1500])
    for last in 1, 150:
        kept = open_numbered(files, num_epochs=None, threads=threads).filter(lambda row, last=last: row["id"] < last)
        assert ids(itertools.islice(kept, 27 * last)) == list(range(last)) * 27


def test_a_mix_of_a_mix_whose_size_is_still_to_be_given(read):
    inner = tfr.mix([read().flat_map(lambda sample: [sample, sample]), read()], [1, 1])
    assert len(list(tfr.mix([inner, read()], [1, 1]).with_epoch_size(10))) == 10


def stopped(loader, count):
    """Return a loader's state after so many batches, and the rest of that epoch."""
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return loader.state_dict(), steps(batches)


@pytest.mark.parametrize(("epoch", "peeked"), [(None, 1), (0, 1), (0, 3)])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_after_loading_loses_and_repeats_nothing(read, workers, epoch, peeked):
    first, second = (tfr.DataLoader(read(min_after_dequeue=9), 10, num_workers=workers) for _ in range(2))
    state, rest = stopped(first, 6)
    second.load_state_dict(state)
    if epoch is not None:
        second.set_epoch(epoch)
    for _ in range(2):
        assert steps(itertools.islice(second, peeked)) == rest[:peeked]
    assert steps(second) == rest
    assert len(steps(second)) == 10


def test_peeking_for_ever_does_not_give_one_batch_for_ever(read):
    first, second = (tfr.DataLoader(read(min_after_dequeue=9), 10) for _ in range(2))
    second.load_state_dict(stopped(first, 6)[0])
    assert len({tuple(ids([next(iter(second))])) for _ in range(10)}) > 5


def test_ctrl_c_at_any_call_inside_iter_skips_no_epoch(read):
    loader, unbroken = (tfr.DataLoader(read(min_after_dequeue=20), 4) for _ in range(2))
    assert steps(loader) == steps(unbroken)
    for place in itertools.count(0, 7):
        calls = itertools.count()

        def ctrl_c(frame, event, argument, place=place, calls=calls):
            caller = frame.f_back.f_code.co_name
            if frame.f_code.co_name == "start" or caller in ("start", "_start_workers", "begin"):
                for _ in range(7):
                    if next(calls) == place:
                        raise KeyboardInterrupt

        sys.settrace(ctrl_c)
        try:
            batches = iter(loader)
            break
        except KeyboardInterrupt:
            assert loader.state_dict()["epoch"] == 1
        finally:
            sys.settrace(None)
    assert place > 70
    assert steps(batches) == steps(unbroken)


@pytest.mark.parametrize(
    "make",
    [
        lambda read, size: tfr.DataLoader(read(), size),
        lambda read, size: tfr.DataLoader(read(rank=1, world_size=2).shuffle(5), size),
        lambda read, size: tfr.DataLoader(read(batch_size=size, batch_transform=dict), None),
        lambda read, size: tfr.DataLoader(tfr.mix([read().filter(chains.is_wanted), read()], [1, 1]), size),
    ],
)
def test_without_workers_another_batch_size_keeps_the_order(read, make):
    first, second = (make(lambda **options: read(min_after_dequeue=9, **options), size) for size in (8, 4))
    state, rest = stopped(first, 3)
    second.load_state_dict(state)
    batches = steps(second)
    assert list(itertools.chain(*batches)) == list(itertools.chain(*rest))
    assert len(batches[0]) == 4


@pytest.mark.parametrize(
    "holding",
    [
        lambda chain: chain.shuffle(20),
        lambda chain: chain.shuffle(500),
        lambda chain: chain.bucket("tokens", batch_size=2, window=50),
        lambda chain: chain.pack(9, ["tokens"], split=False),
    ],
)
def test_a_resume_that_is_given_other_items_is_an_error(read, holding):
    def loader(**rng):
        return tfr.DataLoader(holding(read().filter(lambda _, rng=random: rng.random() < 0.7, **rng)), None)

    random.seed(0)
    for first, second, is_repeatable in (loader(), loader(), False), (loader(rng=True), loader(rng=True), True):
        batches = iter(first)
        list(itertools.islice(batches, 7))
        second.load_state_dict(first.state_dict())
        if is_repeatable:
            assert chains.plain(second) == chains.plain(batches)
            continue
        with pytest.raises(ValueError, match=r"given other items than before.*rng=True"):
            next(iter(second))


@pytest.mark.parametrize(
    "holding", [lambda chain: chain.pack(2, ["tokens"]), lambda chain: chain.flat_map(chains.in_pairs)]
)
def test_a_resume_that_lacks_a_partly_delivered_record_is_an_error(read, holding):
    first, second = (iter(holding(read().filter(lambda sample, n=n: sample["id"] >= n))) for n in (5, 6))
    next(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="given other items than before"):
        next(second)
