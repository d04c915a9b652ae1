"""A reader that cycles to fill a mix or a size gives all of one pass before any of the next."""

import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch.cluster import now_and_then, run
from tests.stages import chains
from tests.stages.test_turns import write
from tests.support import ids, steps, worker_iterator

# Only `pack` with `split`, and `batch`, join the end of one pass to the start of the next, without changing the order.
whole_passes = chains.random_steps().map(
    lambda steps: [step for step in steps if step.name not in ("pack", "few segments", "batch")]
)
storage = st.tuples(st.lists(st.integers(2, 40), min_size=1, max_size=3), st.booleans())
shuffling = st.fixed_dictionaries(
    {"min_after_dequeue": st.sampled_from([0, 5, 500]), "shuffle_files": st.sampled_from([None, False])}
)
endings = st.sampled_from(["size", "mix", "even mix"])


def cycling(chain, ending, size):
    if ending != "size":
        chain = tfr.mix([chain], [1] if ending == "mix" else None, epoch_size=1)
    return chain.with_epoch_size(size)


@examples(120)
@given(storage, whole_passes, shuffling, st.sampled_from([None, False]), endings, st.integers(0, 3))
def test_one_pass_after_another_through_every_buffer_and_window(
    tmp_path_factory, stored, chain, options, scan, ending, epoch
):
    files = write(tmp_path_factory.mktemp("passes"), *stored)
    once = chains.build(tfr.TFRecordDataset(files, chains.SPECS, scan=scan, **options), chain)
    cycled = cycling(once, ending, 4 * len(list(once)))
    cycled.set_epoch(epoch)
    expected = sorted(itertools.chain.from_iterable(chains.model(range(sum(stored[0])), chain)))
    tokens = iter(chains.all_tokens(chains.plain(cycled)))
    for _ in range(3):
        assert sorted(itertools.islice(tokens, len(expected))) == expected


@examples(100)
@given(
    storage,
    chains.random_steps(),
    shuffling,
    st.sampled_from([None, False]),
    endings,
    st.integers(1, 3),
    st.integers(1, 90),
    st.integers(0, 3),
    st.data(),
)
def test_any_step_of_any_epoch_resumes(
    tmp_path_factory, stored, chain, options, scan, ending, workers, size, epoch, data
):
    files = write(tmp_path_factory.mktemp("passes"), *stored)
    first = data.draw(st.sampled_from([0, 0, sum(stored[0]) // 2 * 2 - 2]))

    def make(threads):
        dataset = tfr.TFRecordDataset(files, chains.SPECS, scan=scan, threads=threads, **options)
        dataset = dataset.filter(lambda sample: sample["id"] >= first) if first else dataset
        made = cycling(chains.build(dataset, chain), ending, size)
        made.set_epoch(epoch)
        return made

    if not chains.model(range(first, sum(stored[0])), chain):
        return
    items, state, seen = chains.plain(worker_iterator(make(0), 0, workers)), None, []
    stops = sorted(data.draw(st.lists(st.integers(0, len(items)), min_size=2, max_size=2)))
    for stop, threads in zip([*stops, None], (0, 2, 0), strict=True):
        iterator = worker_iterator(make(threads), 0, workers, state)
        seen += chains.plain(itertools.islice(iterator, None if stop is None else stop - len(seen)))
        state = json.loads(json.dumps(iterator.state_dict()))
    assert seen == items


layouts = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 5))


@examples(50)
@given(
    storage,
    shuffling,
    st.sampled_from([None, 4]),
    st.sampled_from(["size", "mix", "filtered mix", "endless"]),
    st.lists(st.tuples(layouts, st.integers(0, 14)), min_size=1, max_size=2),
    st.integers(0, 3),
    now_and_then,
)
def test_a_resize_keeps_each_record_once_in_each_pass(
    tmp_path_factory, stored, options, slots, kind, stops, epoch, real
):
    """A record's noise tells its pass."""
    files, records = write(tmp_path_factory.mktemp("passes"), *stored), sum(stored[0])
    first = records // 2 if kind == "filtered mix" else 0

    def make(rank, ranks):
        place = {"rank": rank, "world_size": ranks, "num_epochs": 1 if kind == "size" else None, "remainder": "keep"}
        chain = tfr.TFRecordDataset(
            files, {"id": "int64"}, epoch_size=5 * records if kind == "size" else None, **place, **options
        )
        chain = (chain.filter(lambda sample: sample["id"] >= first) if first else chain).map(
            chains.with_noise, rng=True
        )
        chain = chain.shuffle(slots) if slots else chain
        return tfr.mix([chain], [1]) if "mix" in kind else chain

    state, noises, times = None, [], Counter()
    for layout, count in [*stops, ((1, 1, 100), None if kind == "size" else 25)]:
        ranks, state = run(make, *layout, state, count, epoch, real_workers=real)
        noises += [noise for batches in ranks for batch in batches for noise in batch["noise"].tolist()]
        times.update(ids(itertools.chain(*ranks)))
        if all(one["epoch"] > epoch for one in state):
            break
    assert len(noises) == len(set(noises))
    assert times.keys() == set(range(first, records))
    if kind == "size":
        assert set(times.values()) == {5}
    elif kind != "endless":
        assert max(times.values()) - min(times.values()) <= 2


@pytest.fixture
def read(tmp_path):
    files = chains.write_tokens(tmp_path, [120, 80])
    return lambda **options: tfr.TFRecordDataset(files, chains.SPECS, min_after_dequeue=50, **options)


def test_only_num_epochs_blends_passes(read):
    assert len(set(ids(read(num_epochs=2))[:200])) < 190
    assert len(set(ids(read(epoch_size=400))[:200])) == len(set(ids(tfr.mix([read()], [1])))) == 200


@pytest.mark.parametrize(("weights", "least"), [(None, 200), ([1, 1], 180)])
def test_a_buffer_after_a_mix_is_emptied_when_the_mix_has_been_through_its_parts(read, weights, least):
    mixed = tfr.mix([read().subset(0, 0.5), read().subset(0.5, 1)], weights).shuffle(5000)
    for chain in mixed.batch(10).with_epoch_size(20), tfr.mix([mixed], [1]):
        assert len(set(ids(chain))) >= least


@examples(30)
@given(st.sampled_from([None, [1, 1], [5, 1]]), whole_passes, st.integers(0, 2), st.integers(0, 150))
def test_the_stages_after_a_cycling_mix_resume(tmp_path_factory, weights, chain, epoch, stop):
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path_factory.mktemp("mix"), [90]), chains.SPECS)
    mixed = tfr.mix([dataset.subset(0, 0.9), dataset.subset(0.9, 1)], weights).filter(lambda one: one["id"] > 70)
    sized = chains.build(mixed, chain).with_epoch_size(150)
    sized.set_epoch(epoch)
    iterator = iter(sized)
    list(itertools.islice(iterator, stop))
    resumed = worker_iterator(sized, 0, 1, json.loads(json.dumps(iterator.state_dict())))
    assert chains.plain(resumed) == chains.plain(iterator)


def test_a_resize_gives_back_all_the_samples_of_rows_that_were_held(read):
    def make(rank, ranks):
        return tfr.mix([read(rank=rank, world_size=ranks)], [1]).pack(20, ["tokens"], split=False)

    first, state = run(make, 1, 1, None, None, 10)
    second, _ = run(make, 1, 2, None, state)
    tokens = chains.all_tokens(chains.plain(first[0] + second[0]))
    assert sorted(tokens) == sorted(itertools.chain.from_iterable(chains.model(range(200), [])))


@pytest.mark.parametrize(
    "chain",
    [
        lambda read, bucket: bucket(read(num_epochs=None)),
        lambda read, bucket: bucket(read(num_epochs=5)),
        lambda read, bucket: bucket(read()).with_epoch_size(100),
        lambda read, bucket: bucket(read(epoch_size=900)),
        lambda read, bucket: bucket(tfr.mix([read()], [1], epoch_size=900)),
        lambda read, bucket: tfr.mix([bucket(read())], [1], epoch_size=100),
    ],
)
def test_no_batch_of_a_bucket_holds_copies(read, chain):
    def by_own_length(samples):
        lengthened = samples.map(lambda one: one | {"tokens": one["id"].repeat(one["id"] + 1)})
        return lengthened.bucket("tokens", batch_size=8, pad={"tokens": -1})

    batches = steps(itertools.islice(chain(read, by_own_length), 100))
    assert all(len(batch) == len(set(batch)) for batch in batches)
    assert sum(map(len, batches)) > 760
