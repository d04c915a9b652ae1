"""`split`: disjoint parts that hold every record, and that nothing but the key and the seed decides."""

import shutil

import numpy as np
import pytest
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch import cluster
from tests.stages import chains
from tests.support import FORMATS, ids, open_numbered, write_numbered


def id_sets(parts):
    return [set(ids(part)) for part in parts]


@pytest.mark.parametrize("by", [None, "id"])
@pytest.mark.parametrize("format", FORMATS)
def test_parts_hold_each_record_once_in_about_their_shares(tmp_path, format, by):
    parts = open_numbered(write_numbered(tmp_path, [1500, 500], format), format).split([0.7, 0.2, 0.1], by=by)
    found = list(map(ids, parts))
    assert sorted(number for part in found for number in part) == list(range(2000))
    np.testing.assert_allclose(list(map(len, found)), [1400, 400, 200], atol=60)


def test_the_parts_are_pinned(tmp_path):
    """A record that moved to another part in a later release would leak into validation."""
    samples = [{"id": n, "word": f"w{n}", "x": n + 0.5} for n in range(24)]
    dataset = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", samples))
    found = {by: ids(dataset.split([0.75, 0.25], by=by)[1]) for by in (None, "id", "word", "x")}
    assert found == {
        None: [4, 7, 10, 16, 18, 20, 21, 22],
        "id": [2, 3, 5, 8, 10, 11, 13, 14, 16, 19, 20, 21],
        "word": [2, 4, 11, 13, 15, 20, 22, 23],
        "x": [2, 3, 5, 8, 9, 10, 13, 15, 21],
    }


@examples(25)
@given(
    by=st.sampled_from([None, "id"]),
    ranks=st.integers(1, 3),
    workers=st.integers(0, 2),
    epoch=st.integers(0, 3),
    options=st.fixed_dictionaries(
        {
            "min_after_dequeue": st.sampled_from([1, 30]),
            "seed": st.integers(0, 9),
            "scan": st.sampled_from([None, False]),
        }
    ),
    steps=st.lists(st.builds(chains.Step, st.sampled_from(["map", "noise", "shuffle"]), st.just(5)), max_size=2),
)
def test_order_layout_and_folder_change_no_part(tmp_path_factory, by, ranks, workers, epoch, options, steps):
    here, there = tmp_path_factory.mktemp("split"), tmp_path_factory.mktemp("moved")
    expected = id_sets(
        tfr.TFRecordDataset(chains.write_tokens(here, [20, 9, 14]), chains.SPECS).split([0.6, 0.4], by=by)
    )
    files = [shutil.copy(path, there) for path in sorted(here.iterdir(), reverse=True)]
    for part in 0, 1:

        def make(rank, ranks, part=part):
            dataset = tfr.TFRecordDataset(files, chains.SPECS, rank=rank, world_size=ranks, remainder="mask", **options)
            return chains.build(dataset, steps).batch(3).split([0.6, 0.4], by=by)[part]

        batches, _ = cluster.run_together(make, ranks, workers, None, epoch=epoch)
        batches = [batch for own in batches for batch in own]
        assert set(ids(batches)) == expected[part]
        assert sorted(number for one in batches for number in one["id"][one["_valid"]].tolist()) == sorted(
            expected[part]
        )


def test_a_key_goes_to_one_part_however_it_is_stored(tmp_path):
    users = np.arange(600) % 200
    samples = [{"id": n, "user": int(user), "name": f"é{user}"} for n, user in enumerate(users)]
    files = tfr.write_shards(tmp_path / "a", samples)
    (tmp_path / "a.csv").write_text(
        "id,user,name\n" + "".join(f"{n},{u}.0,é{u}\n" for n, u in enumerate(users)), "utf-8"
    )
    as_lists = tfr.TFRecordDataset(files, {"id": "int64", "user": tfr.VarLen("int32"), "name": tfr.VarLen("bytes")})
    plain = tfr.TFRecordDataset(files)
    as_python = plain.map(lambda one: one | {"user": int(one["user"])})
    for by in "user", "name":
        expected = id_sets(plain.split([0.5, 0.5], by=by))
        assert not {users[n] for n in expected[0]} & {users[n] for n in expected[1]}
        for other in as_lists, as_lists.map(dict), as_python, tfr.CSVDataset(tmp_path / "a.csv"):
            assert id_sets(other.split([0.5, 0.5], by=by)) == expected


def test_a_seed_and_a_second_split_draw_anew(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [2000]))
    _, held_out = dataset.split([0.8, 0.2], by="id")
    assert 40 < len(set(ids(held_out)) & set(ids(dataset.split([0.8, 0.2], by="id", seed=1)[1]))) < 120
    validation, test = id_sets(held_out.split([0.5, 0.5], by="id"))
    assert validation | test == set(ids(held_out)) and abs(len(validation) - len(test)) < 80


def test_what_is_made_of_one_record_or_packed_later_stays_with_it(tmp_path):
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [90]), chains.SPECS, min_after_dequeue=20)
    expected = id_sets(dataset.split([0.5, 0.5]))
    for part, records in zip(dataset.pack(16).split([0.5, 0.5]), expected, strict=True):
        assert {token // 100 for token in chains.all_tokens(chains.plain(part))} == records
    pairs = id_sets(dataset.flat_map(lambda sample: [sample, sample]).split([0.5, 0.5]))
    assert pairs == expected


def test_a_part_has_the_same_global_batches_on_any_layout(tmp_path):
    files = write_numbered(tmp_path, [70, 50])

    def make(rank, ranks):
        return open_numbered(files, rank=rank, world_size=ranks, min_after_dequeue=16).split([0.8, 0.2])[0]

    whole = cluster.run_streams(make, 1, 0, 6, global_batch_size=6).steps
    begun = cluster.run_streams(make, 2, 0, 3, steps=5, global_batch_size=6)
    assert begun.steps + cluster.run_streams(make, 3, 0, 1, begun.states[0], global_batch_size=6).steps == whole


def test_a_state_of_one_part_fits_no_other(tmp_path):
    first, second = open_numbered(write_numbered(tmp_path, [40])).split([0.5, 0.5])
    with pytest.raises(ValueError, match="part of split"):
        iter(second).load_state_dict(iter(first).state_dict())


def test_what_cannot_be_split_is_refused(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [4]))
    for fractions in 0.9, [], [90, 10], [0.5, 0.4], [1.5, -0.5], [float("nan"), 1], "train":
        with pytest.raises(ValueError, match="add up to 1"):
            dataset.split(fractions)
    with pytest.raises(ValueError, match='names "user", but the samples have: "id"'):
        dataset.split([0.5, 0.5], by="user")
    with pytest.raises(tfr.DataError, match=r"record 0.*the item is a tuple"):
        list(dataset.map(lambda sample: (1, 2)).split([0.5, 0.5], by="id")[0])
    with pytest.raises(ValueError, match="Split each first"):
        tfr.mix([dataset.batch(2), dataset.batch(2)]).split([0.5, 0.5])
    with pytest.warns(UserWarning, match=r"split\(\)\[1\] keeps nothing"):
        list(dataset.split([1 - 1e-9, 1e-9])[1])


def test_a_split_by_another_key_changes_nothing_and_an_unclear_one_is_refused(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [300]))
    training = set(ids(dataset.split([0.8, 0.2], by="id")[0]))
    half = dataset.split([0.5, 0.5])[0]
    assert set(ids(half.split([0.8, 0.2], by="id")[0])) == training & set(ids(half))
    with pytest.raises(ValueError, match="Pass another seed="):
        (dataset + half).split([0.8, 0.2])
    with pytest.raises(ValueError, match="Split first"):
        dataset.batch(4).map(lambda batch: {"id": batch["id"] // 10}).split([0.5, 0.5], by="id")
