"""What each method of a chain promises: its items, random numbers, errors and limits. `pack` has its own file."""

import itertools
import pickle
import random
import textwrap
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.stages import chains
from tests.support import ids, steps, worker_iterator
from torch_tfrecord import stages
from torch_tfrecord.stages.base import Stage


@pytest.fixture
def files(tmp_path):
    return chains.write_tokens(tmp_path, [70, 50])


def read(files, **options):
    return tfr.TFRecordDataset(files, chains.SPECS, **options)


def noises(items):
    """Return the random number that each record was given, by its id."""
    return {
        number: noise
        for item in items
        for number, noise in zip(ids([item]), item["noise"].reshape(-1).tolist(), strict=True)
    }


def test_a_datasets_options_give_the_same_items_as_a_chain(files):
    common = {"min_after_dequeue": 9, "rank": 1, "world_size": 3}
    functions = {"filter": chains.is_wanted, "transform": chains.reversed_tokens}
    short = read(files, epoch_size=200, batch_size=8, **common, **functions)
    long = read(files, **common).filter(chains.is_wanted).with_epoch_size(200).map(chains.reversed_tokens).batch(8)
    assert chains.plain(short) == chains.plain(long)
    assert len(short) == len(long) == 9


def test_the_example_of_a_new_stage_runs_and_resumes(files):
    names = {"__name__": __name__, "dataclass": dataclass, "partial": partial, "Stage": Stage}
    exec(textwrap.dedent(stages.__doc__[stages.__doc__.index("    @dataclass") :]), names)
    chain = read(files, min_after_dequeue=9)._then(names["Number"]()).batch(7)
    chain.set_epoch(0)
    assert repr(chain).endswith(".number().batch(7)")
    iterator = iter(chain)
    batches = list(itertools.islice(iterator, 5))
    batches += worker_iterator(chain, 0, 1, iterator.state_dict())
    assert torch.cat([batch["number"] for batch in batches]).tolist() == list(range(120))
    assert sorted(ids(batches)) == list(range(120))


def test_the_repr_shows_the_chain(files):
    chain = read(files, seed=3).map(chains.with_noise, rng=True).shuffle(5).pack(8, split=False).batch(2)
    expected = 'part-0" and 1 more, seed=3).map(with_noise, rng=True).shuffle(5).pack(8, split=False).batch(2)'
    assert repr(chain).startswith('TFRecordDataset("')
    assert repr(chain).endswith(expected)
    assert repr(tfr.mix([chain], [1], epoch_size=4)) == f"mix([{chain!r}], [1.0])"


def test_random_numbers_follow_the_record_and_the_epoch_alone(files, tmp_path):
    def noisy(files=files, epoch=0, **options):
        chain = read(files, **options).map(chains.with_noise, rng=True)
        chain.set_epoch(epoch)
        return chain

    expected = noises(noisy())
    assert len(set(expected.values())) == 120
    (tmp_path / "moved").mkdir()
    assert noises(noisy(chains.write_tokens(tmp_path / "moved", [70, 50]), threads=2, min_after_dequeue=7)) == expected
    readers = [
        worker_iterator(noisy(rank=rank, world_size=7, remainder="pad"), worker, 2)
        for rank, worker in itertools.product(range(7), range(2))
    ]
    assert noises(itertools.chain.from_iterable(readers)) == expected
    for other in noisy(epoch=1), noisy(seed=1), noisy().map(chains.with_noise, rng=True):
        assert set(noises(other).values()).isdisjoint(expected.values())


@pytest.mark.parametrize(
    "repeated",
    [
        lambda chain: chain(num_epochs=3),
        lambda chain: chain().filter(bool).with_epoch_size(360),
        lambda chain: chain().flat_map(lambda sample: [sample] * 3),
    ],
)
def test_each_pass_and_each_item_of_a_flat_map_has_numbers_of_its_own(files, repeated):
    chain = repeated(lambda **options: read(files, **options)).map(chains.with_noise, rng=True)
    assert len({int(sample["noise"]) for sample in chain}) == 360


def from_globals(sample):
    return sample | {
        "noise": torch.tensor(
            int(torch.randint(2**20, ())) + np.random.randint(2**20) * 2**20 + random.randrange(2**20) * 2**40
        )
    }


def test_the_global_generators_are_seeded_for_the_call_and_restored(files):
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed_all():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed_all()
    untouched = draws()
    first = noises(read(files).map(from_globals, seed_globals=True))
    seed_all()
    assert noises(read(files, min_after_dequeue=9).map(from_globals, seed_globals=True)) == first
    assert draws() == untouched
    assert all(len({noise >> shift & 2**20 - 1 for noise in first.values()}) > 110 for shift in (0, 20, 40))
    with pytest.raises(ValueError, match="threads="):
        read(files, threads=1).map(from_globals, seed_globals=True)
    with pytest.raises(ValueError, match="threads="):
        tfr.mix([read(files, threads=1), read(files).map(from_globals, seed_globals=True)], [1, 1])


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_every_way_of_starting_workers_gives_the_same_items(files, context):
    def chain(threads):
        parts = [read(files, min_after_dequeue=5, threads=threads).subset(*part) for part in ((0, 0.5), (0.5, 1))]
        mixed = tfr.mix([part.flat_map(chains.in_pairs) for part in parts], [2, 1], epoch_size=90)
        return mixed.shuffle(7).map(chains.with_noise, rng=True).batch(4)

    loader = tfr.DataLoader if context == "spawn" else DataLoader
    assert chains.plain(loader(chain(2), None, num_workers=1, multiprocessing_context=context)) == chains.plain(
        chain(0)
    )


def fails_on_77(sample):
    if 77 in ids([sample]):
        raise KeyError("mine")
    return sample


def yields_until_77(sample):
    yield sample
    yield fails_on_77(sample)


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(
    ("lengthen", "before"),
    [
        (lambda chain: chain.map(fails_on_77), 77),
        (lambda chain: chain.filter(fails_on_77), 77),
        (lambda chain: chain.flat_map(yields_until_77), 155),
        (lambda chain: chain.batch(7).map(fails_on_77), 77),
    ],
)
def test_an_error_names_its_record_and_comes_in_its_turn(files, threads, lengthen, before):
    seen = []
    with pytest.raises(KeyError, match=r"(?s)mine.*part-1, record 7\."):
        seen.extend(lengthen(read(files, threads=threads)))
    assert len(ids(seen)) == before


def test_a_flat_map_makes_only_one_item_ahead(files):
    made = itertools.count()
    iterator = iter(read(files).flat_map(lambda sample: ({"id": next(made)} for _ in itertools.count())))
    assert [next(iterator)["id"] for _ in range(3)] == [0, 1, 2]
    assert next(made) == 4


@pytest.mark.parametrize("result", [None, {"id": 1}, "text"])
def test_a_flat_map_that_returns_no_items_is_refused(files, result):
    with pytest.raises(TypeError, match="yields items or returns a list"):
        list(read(files).flat_map(lambda sample: result))


def test_shuffle_moves_items_as_far_as_a_datasets_buffer_does(tmp_path):
    files = chains.write_tokens(tmp_path, [6000])
    moves = np.argsort(ids(read(files, shuffle_files=False).shuffle(100))) - np.arange(6000)
    assert moves.min() == -100
    assert moves[1000:5000].std() == pytest.approx(100.5, rel=0.1)


def test_a_late_resume_replays_no_more_than_an_early_one(tmp_path):
    files, calls = chains.write_tokens(tmp_path, [3000]), []
    chain = read(files).map(lambda sample: calls.append(1) or sample).shuffle(30)
    chain.set_epoch(0)
    iterator, replayed = iter(chain), []
    for count in 300, 2400:
        list(itertools.islice(iterator, count))
        calls.clear()
        next(worker_iterator(chain, 0, 1, iterator.state_dict()))
        replayed.append(len(calls))
    assert max(replayed) < 300


@pytest.mark.parametrize(
    "lengthen",
    [
        lambda chain: chain.flat_map(lambda _: []),
        lambda chain: chain.filter(lambda _: False),
        lambda chain: chain.map(lambda _: {"tokens": []}).pack(4),
    ],
)
def test_an_epoch_that_nothing_gets_into_does_not_hang(files, lengthen):
    with pytest.raises(tfr.DataError, match="No record gets past"):
        list(lengthen(read(files)).with_epoch_size(5))


@pytest.mark.parametrize("step", ["filter", "flat_map", "pack", "bucket"])
def test_an_unknown_number_of_items_is_refused_on_several_ranks(files, step):
    def chain(**options):
        return chains.Step(step, 8).on(read(files, rank=0, world_size=2, **options))

    with pytest.raises(ValueError, match=rf"With {step}\(\).*with_epoch_size"):
        iter(chain())
    with pytest.raises(TypeError, match="with_epoch_size"):
        len(chain())
    for allowed in (
        chain(num_epochs=None),
        chain(remainder="keep"),
        chain().with_epoch_size(9),
        tfr.mix([chain()], [1], epoch_size=9),
    ):
        assert next(iter(allowed))


def test_repeats_come_only_after_a_readers_assigned_items(files):
    assigned = list(itertools.chain.from_iterable(chains.model(range(120), [chains.Step("flat_map")])))
    pairs = read(files, min_after_dequeue=5).flat_map(chains.in_pairs).shuffle(50)
    rows = chains.plain(pairs.pack(11, "tokens").with_epoch_size(60))
    assert sorted(chains.all_tokens(rows)[: len(assigned)]) == sorted(assigned)
    assert len(chains.all_tokens(rows)) == 60 * 11
    assert {len(batch["id"]) for batch in pairs.batch(7).with_epoch_size(60)} == {7}


def test_buckets_hold_similar_lengths_from_one_window_in_random_order(files):
    batches = list(read(files).bucket("tokens", batch_size=4, window=48, pad={"tokens": -1}))
    assert [sorted(ids(batches[at : at + 12])) for at in (0, 12, 24)] == [
        [*range(48)],
        [*range(48, 96)],
        [*range(96, 120)],
    ]
    widths = [batch["tokens"].shape[1] for batch in batches[:12]]
    assert widths != sorted(widths)
    assert all((batch["tokens"] > 0).all() for batch in batches)
    padded = list(read(files).bucket("tokens", max_tokens=40, pad={"tokens": -1}))
    assert all(batch["tokens"].numel() <= 40 and 0 not in batch["tokens"] for batch in padded)
    assert chains.plain(padded) == chains.plain(
        read(files).map(dict).bucket("tokens", max_tokens=40, pad={"tokens": -1})
    )


@pytest.mark.parametrize(
    ("key", "words"),
    [("tokens", r"part-0, record 5: .*max_tokens=5"), ("id", "has no length"), ("x", '"id", "tokens"')],
)
def test_what_cannot_be_bucketed_is_named(files, key, words):
    with pytest.raises(tfr.FeatureError, match=words):
        list(read(files).bucket(key, max_tokens=5))


def test_pads_are_taken_by_datasets_and_by_batch(files):
    for chain in read(files, pad={"tokens": -1}, batch_size=2), read(files).batch(2, pad={"tokens": -1}):
        assert next(iter(chain))["tokens"].tolist() == [[1, -1], [101, 102]]
    with pytest.raises(tfr.FeatureError, match=r"part-0, record 3: .*tokens"):
        list(read(files).batch(2, pad={"tokens": tfr.Pad(0, length=3)}))
    assert next(iter(read(files).batch(5, collate_fn=len))) == 5


def test_a_mixs_weights_count_its_chains_items(tmp_path):
    corpora = [chains.write_tokens(tmp_path, [40], 1000 * at, name) for at, name in enumerate("abc")]
    long = read(corpora[0]).map(lambda sample: {"tokens": sample["tokens"].repeat(9)})
    rest = tfr.mix([read(files).pack(16) for files in corpora[1:]], [3, 1])
    rows = list(tfr.mix([long.pack(16), rest], [6, 4]).with_epoch_size(3000))
    shares = Counter(int(row["tokens"][0]) // 100_000 for row in rows)
    assert [shares[at] / 3000 for at in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    with pytest.raises(ValueError, match="with_epoch_size"):
        iter(rest)


def test_each_rank_chooses_a_mixs_parts_for_itself_unless_told(files):
    def sources(rank, **options):
        whole = read(files, rank=rank, world_size=2)
        mixed = tfr.mix([whole.subset(0, 0.5), whole.subset(0.5, 1)], [1, 1], **options)
        return [number < 60 for (number,) in steps(mixed)]

    assert sources(0) == sources(0, by_rank=True) != sources(1, by_rank=True)
    assert sources(0, by_rank=False) == sources(1, by_rank=False)


def test_robot_episodes_become_shuffled_steps_on_two_ranks_and_resume(real_data):
    def to_steps(episode):
        for action, image in zip(episode["steps/action"], episode["steps/observation/image_0"], strict=True):
            yield {"action": action, "image": image}

    def make(rank):
        features = {"steps/action": tfr.VarLen("float32", (7,)), "steps/observation/image_0": tfr.VarLen("bytes")}
        folder = real_data / "tfds" / "bridge_dataset"
        episodes = tfr.TFRecordDataset(folder, features, split="train", rank=rank, world_size=2)
        decoded = episodes.flat_map(to_steps).shuffle(16).with_epoch_size(48)
        return tfr.DataLoader(decoded.map(lambda step: step | {"image": tfr.decode_image(step["image"], size=8)}), 4)

    for rank in range(2):
        loader, resumed = make(rank), make(rank)
        batches = iter(loader)
        assert next(batches)["image"].shape == (4, 3, 8, 8)
        resumed.load_state_dict(loader.state_dict())
        rest = chains.plain(batches)
        assert (len(rest), chains.plain(resumed)) == (5, rest)


@pytest.mark.parametrize("mixed", [False, True])
def test_short_unshuffled_epochs_of_a_flat_map_come_to_every_record(files, mixed):
    items = read(files).flat_map(lambda sample: [sample] * 10)
    chain = (tfr.mix([items], [1]) if mixed else items).with_epoch_size(120)
    assert len({number for _ in range(25) for number in ids(chain)}) == 120


def test_a_mix_keeps_the_keys_that_only_some_of_its_parts_have(files):
    labelled = read(files).map(lambda sample: sample | {"labels": sample["tokens"] + 1000_000})
    rows = list(tfr.mix([read(files).pack(8), labelled.pack(8, pad={"labels": -100})], [1, 1], epoch_size=400))
    assert 160 < sum("labels" in row for row in rows) < 240


def test_an_epoch_reaches_the_chains_that_were_made_from_a_dataset(files):
    dataset, other = (read(files, min_after_dequeue=9) for _ in range(2))
    dataset, chain = pickle.loads(pickle.dumps((dataset, dataset.map(dict).map(dict))))
    dataset.set_epoch(5)
    other.set_epoch(5)
    assert ids(chain) == ids(other)
    chain.set_epoch(6)
    assert ids(dataset) == ids(other) != ids(chain)


def test_bucket_takes_a_function_that_gives_a_samples_length(tmp_path):
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [90]), chains.SPECS)
    dataset.set_epoch(0)
    by_function = dataset.bucket(lambda sample: len(sample["tokens"]), max_tokens=12)
    assert chains.plain(by_function) == chains.plain(dataset.bucket("tokens", max_tokens=12))
    pairs = dataset.map(lambda sample: (sample["id"], sample["tokens"])).bucket(
        lambda pair: len(pair[1]), batch_size=15
    )
    assert sorted(tokens.shape[1] for _, tokens in pairs) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(tfr.DataError, match=r"record 0: bucket..'s function gave 0.5"):
        list(dataset.bucket(lambda sample: 0.5, batch_size=2))
