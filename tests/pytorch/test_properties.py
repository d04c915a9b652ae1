"""Coverage, equal steps, lengths and resume, over layouts that nobody would think to write down."""

import itertools
import json
from collections import Counter

from hypothesis import given, strategies as st

from tests.conftest import examples
from tests.support import FORMATS, ids, open_numbered, steps, worker_iterator, write_numbered

shards = st.tuples(
    st.lists(st.sampled_from([0, 0, 1, 2, 5, 17, 40, 130]), min_size=1, max_size=6),
    st.sampled_from(FORMATS),
    st.sampled_from([None, None, "gzip", "zlib"]),
)
reading = st.fixed_dictionaries(
    {
        "min_after_dequeue": st.sampled_from([0, 1, 7, 300]),
        "shuffle_files": st.sampled_from([None, False, True]),
        "batch_size": st.sampled_from([None, 1, 4, 32]),
        "seed": st.integers(0, 3),
        "threads": st.sampled_from([0, 0, 0, 2]),
    }
)
remainders = st.sampled_from(["pad", "mask", "drop", "keep"])


def delivered(state):
    (text,) = (text for key, text in state.items() if key != "version")
    stages = json.loads(text)["stages"]
    return stages["delivered"] if stages else 0


def read_and_resume(make, workers, fraction):
    """Each worker's items. On the way, checks that a new dataset resumes each of them exactly."""
    dataset, everything = make(), []
    for worker in range(workers):
        iterator = worker_iterator(dataset, worker, workers)
        items, states = [], [iterator.state_dict()]
        for item in itertools.islice(iterator, 2000):
            items.append(item)
            states.append(iterator.state_dict())
        stop = round(fraction * len(items))
        saved = json.dumps(states[stop])
        assert len(saved) < 1000
        resumed = worker_iterator(make(), worker, workers, json.loads(saved))
        assert steps(itertools.islice(resumed, 2000 - stop)) == steps(items[stop:])
        assert delivered(resumed.state_dict()) == delivered(states[-1])
        everything.append(items)
    return everything


@examples(250)
@given(shards, reading, st.integers(1, 5), st.integers(1, 3), remainders, st.integers(1, 3), st.floats(0, 1))
def test_counted_records_come_once_in_equal_steps(
    tmp_path_factory, layout, options, ranks, workers, remainder, passes, fraction
):
    sizes, format, compression = layout
    files = write_numbered(tmp_path_factory.mktemp("d"), sizes, format, compression)
    total, seen, valid, shapes, per_rank = sum(sizes) * passes, Counter(), Counter(), set(), []
    for rank in range(ranks):

        def make(rank=rank):
            layout = {"rank": rank, "world_size": ranks, "remainder": remainder, "num_epochs": passes}
            return open_numbered(files, format, **options, **layout)

        by_worker = read_and_resume(make, workers, fraction)
        items = list(itertools.chain(*by_worker))
        assert len(make()) == len(items)
        assert sum(len(step) < (options["batch_size"] or 1) for step in steps(items)) <= 1
        shapes.add(tuple(tuple(map(len, steps(own))) for own in by_worker))
        per_rank.append(len(ids(items)))
        seen.update(ids(items))
        if remainder == "mask":
            valid.update(number for item in items for number in item["id"][item["_valid"]].tolist())
    exact = Counter(dict.fromkeys(range(sum(sizes)), passes))
    if remainder == "keep":
        assert seen == exact
        assert max(per_rank) - min(per_rank) <= 1
        return
    assert len(shapes) == 1
    if remainder == "drop":
        assert seen <= exact
        assert seen.total() == total - total % ranks
    else:
        assert seen >= exact
        assert seen.total() == total + -total % ranks
        assert remainder == "pad" or valid == exact


@examples(120)
@given(shards, reading, st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.floats(0, 1))
def test_uncounted_records_come_once(tmp_path_factory, layout, options, ranks, workers, passes, fraction):
    sizes, format, compression = layout
    files = write_numbered(tmp_path_factory.mktemp("d"), sizes, format, compression)
    seen = Counter()
    for rank in range(ranks):

        def make(rank=rank):
            layout = {"rank": rank, "world_size": ranks, "remainder": "keep", "num_epochs": passes}
            return open_numbered(files, format, scan=False, **options, **layout)

        seen.update(ids(itertools.chain(*read_and_resume(make, workers, fraction))))
    assert seen == Counter(dict.fromkeys(range(sum(sizes)), passes))


def is_even(sample):
    return int(sample.get("id", sample.get("line"))) % 2 == 0


@examples(150)
@given(
    shards.filter(lambda layout: sum(layout[0])),
    reading,
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([1, 10, 101, 400]),
    st.sampled_from([None, False]),
    st.sampled_from([None, is_even]),
    st.floats(0, 1),
)
def test_epoch_size_keeps_ranks_in_step(tmp_path_factory, layout, options, ranks, workers, size, scan, keep, fraction):
    sizes, format, compression = layout
    files = write_numbered(tmp_path_factory.mktemp("d"), sizes, format, compression)
    seen, is_exact = Counter(), scan is None and keep is None
    remainder = "mask" if is_exact and size <= sum(sizes) else "keep" if is_exact else "pad"
    for rank in range(ranks):

        def make(rank=rank):
            layout = {"rank": rank, "world_size": ranks, "remainder": remainder, "epoch_size": size}
            return open_numbered(files, format, scan=scan, filter=keep, **options, **layout)

        items = list(itertools.chain(*read_and_resume(make, workers, fraction)))
        assert len(items) == len(make())
        assert len(ids(items)) == (len(range(rank, size, ranks)) if remainder == "keep" else -(-size // ranks))
        seen.update(number for item in items for number in item["id"][item.get("_valid", ...)].reshape(-1).tolist())
    assert seen.total() == (size if is_exact else size + -size % ranks)
    if keep:
        assert all(number % 2 == 0 for number in seen)
    elif scan is None:
        times = [seen[number] for number in range(sum(sizes))]
        assert max(times) - min(times) <= 1


@examples(25)
@given(shards.filter(lambda layout: sum(layout[0]) > 16), reading, st.sampled_from([None, False]), st.floats(0, 1))
def test_an_endless_reader_meets_every_record(tmp_path_factory, layout, options, scan, fraction):
    sizes, format, compression = layout
    files = write_numbered(tmp_path_factory.mktemp("d"), [min(size, 17) for size in sizes], format, compression)
    options |= {"batch_size": None, "min_after_dequeue": min(options["min_after_dequeue"], 7)}

    def make():
        return open_numbered(files, format, scan=scan, num_epochs=None, rank=1, world_size=3, **options)

    (items,) = read_and_resume(make, 1, fraction)
    assert len(items) == 2000
    assert set(ids(items)) == set(range(sum(min(size, 17) for size in sizes)))
