import gzip
import random
import warnings
from collections import Counter

import pytest
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.storage.reading import flipped, frames, load, opened, payloads, read
from tests.support import example, ids, worker_iterator

pytestmark = pytest.mark.filterwarnings("ignore:Skipped:UserWarning", "ignore:This reader skipped:UserWarning")

FRAME = 24  # the bytes that each record of `payloads` takes in a file
COUNTS = ["index", "scan", "none"]


def damaged(folder, counts, damage, total=100, per_shard=50, size=8):
    """Writes a series, and replaces shard 0 by `damage` of it. Gives a function that opens the series."""
    paths = tfr.write_shards(folder / "a", payloads(total, size=size), records_per_shard=per_shard)
    with open(paths[0], "r+b") as file:
        data = damage(file.read())
        file.seek(0)
        file.write(data)
    index = folder / "a.index.json"
    index.touch() if counts == "index" else index.unlink()
    return lambda **options: opened(paths, on_error="skip", scan=None if counts == "scan" else False, **options)


def without(numbers, total=100, size=8):
    return [record for number, record in enumerate(payloads(total, size=size)) if number not in numbers]


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("record", [0, 2, 4])
def test_a_flip_anywhere_in_a_record_costs_that_record_alone(tmp_path, counts, record):
    for byte in range(record * FRAME, (record + 1) * FRAME):
        dataset = damaged(tmp_path, counts, lambda data, byte=byte: flipped(data, byte, byte % 8), 10, 5)()
        with pytest.warns(UserWarning, match=rf"Skipped: .*a-00000-of-00002, record {record} \(byte {record * FRAME}"):
            assert read(dataset) == without([record], 10)
        assert dataset.skipped == 1


@pytest.mark.parametrize(("counts", "skipped"), [("index", 700), ("scan", 1), ("none", 1)])
def test_a_wiped_stretch_costs_up_to_the_next_header(tmp_path, counts, skipped):
    def wipe(data):
        return data[:101_000] + bytes(699_500) + data[800_500:]

    dataset = damaged(tmp_path, counts, wipe, 2500, 2500, size=984)()
    assert read(dataset) == without(range(101, 801), 2500, 984)
    assert dataset.skipped == skipped


@pytest.mark.parametrize("scan", [None, False])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_cut_shard_of_three_costs_its_last_record(tmp_path, scan, compress):
    for number, cut in enumerate([None, -5, None]):
        (tmp_path / f"part-{number}").write_bytes(compress(frames(payloads(10, number * 10))[:cut]))
    with pytest.raises(tfr.CorruptRecordError, match=rf"part-1, record 9 \(byte {9 * FRAME}\)"):
        read(opened(tmp_path, scan=scan))
    dataset = opened(tmp_path, on_error="skip", scan=scan)
    for _ in range(2):
        assert (read(dataset), dataset.skipped) == (without([19], 30), 1)


def test_frames_inside_a_damaged_payload_are_not_taken_for_records(tmp_path):
    (tmp_path / "a").write_bytes(flipped(frames([b"!" + frames([b"inner"]), *payloads(3)]), 12))
    assert read(opened(tmp_path, on_error="skip")) == payloads(3)


def test_a_broken_stream_costs_the_rest_of_its_shard_and_the_index_counts_that(tmp_path):
    records = [random.Random(number).randbytes(50) for number in range(90)]
    paths = tfr.write_shards(tmp_path / "a", records, records_per_shard=30, compression="gzip")
    dataset = opened(paths, on_error="skip")
    with open(paths[1], "r+b") as file:
        file.truncate(1000)
    seen = read(dataset)
    assert 10 < dataset.skipped < 20
    assert seen == records[: 60 - dataset.skipped] + records[60:]


@pytest.mark.parametrize("options", [{"epoch_size": 40}, {"rank": 0, "world_size": 3, "remainder": "pad"}])
def test_the_count_outlasts_the_records_that_fill_an_epoch(tmp_path, options):
    dataset = damaged(tmp_path, "index", lambda data: flipped(data, 5 * FRAME + 14))(**options)
    assert (len(read(dataset)), dataset.skipped) == (len(dataset), 1)


def test_oversized_malformed_and_unsuitable_records_are_skipped_too(tmp_path):
    bad = [example(99, 500), b"\xff\xff", b""]
    (tmp_path / "a").write_bytes(frames([*map(example, range(5)), *bad, *map(example, range(5, 9))]))
    dataset = tfr.TFRecordDataset(tmp_path, {"id": "int64"}, on_error="skip", max_record_bytes=100, batch_size=4)
    assert [batch["id"].tolist() for batch in dataset] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert dataset.skipped == 3


def test_warnings_stop_after_ten_and_end_with_the_total(tmp_path):
    def scratch(data):
        return b"".join(flipped(data[at : at + 2 * FRAME], 15) for at in range(0, len(data), 2 * FRAME))

    with warnings.catch_warnings(record=True, action="always") as caught:
        read(damaged(tmp_path, "scan", scratch)())
    assert len(caught) == 11
    assert "skipped 25 records in all" in str(caught[-1].message)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("counts", COUNTS)
def test_the_parent_sees_what_its_workers_skipped_in_the_latest_epoch(tmp_path, counts, persistent):
    dataset = damaged(tmp_path, counts, lambda data: flipped(flipped(data, 15), 90 * FRAME), per_shard=100)()
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=persistent)
    for _ in range(2):
        assert (sorted(read(loader)), dataset.skipped) == (sorted(without([0, 90])), 2)


@st.composite
def damages(draw):
    """Stretches to overwrite in a shard of 60 records. They leave the last, by which the index knows it."""
    return draw(st.lists(st.tuples(st.integers(0, 55 * FRAME), st.integers(1, 3 * FRAME)), min_size=1, max_size=3))


def spoil(stretches, lost):
    def damage(data):
        spoiled = bytearray(data)
        for start, size in stretches:
            spoiled[start : start + size] = bytes(byte ^ 0x55 for byte in data[start : start + size])
            lost.update(range(start // FRAME, (start + size - 1) // FRAME + 1))
        return spoiled

    return damage


@settings(max_examples=40)
@given(
    stretches=damages(),
    counts=st.sampled_from(COUNTS),
    ranks=st.integers(1, 3),
    workers=st.integers(1, 3),
    buffer=st.sampled_from([0, 9]),
    batch_size=st.sampled_from([1, 4]),
    stop=st.integers(0, 12),
)
def test_ranks_stay_in_step_lose_nothing_else_and_resume_exactly(
    tmp_path, stretches, counts, ranks, workers, buffer, batch_size, stop
):
    lost = set()
    make = damaged(tmp_path, counts, spoil(stretches, lost), 100, 60)
    options = {"world_size": ranks, "min_after_dequeue": buffer, "batch_size": batch_size}
    options |= {"remainder": "keep" if counts == "none" else "pad"}
    seen, steps = Counter(), set()
    for rank in range(ranks):
        dataset, taken = make(rank=rank, **options), 0
        for worker in range(workers):
            iterator = worker_iterator(dataset, worker, workers)
            before = [batch["record"] for _, batch in zip(range(stop), iterator, strict=False)]
            state, rest = iterator.state_dict(), read(iterator)
            assert read(worker_iterator(make(rank=rank, **options), worker, workers, state)) == rest
            seen.update(record for batch in before + rest for record in batch)
            taken += len(before + rest)
        steps.add(taken)
    assert seen.keys() == set(without(lost))
    assert len(steps) == 1 or counts == "none"
    assert max(seen.values()) == 1 or (ranks > 1 and counts != "none")


def test_ranks_without_counts_stay_in_step_by_epoch_size(tmp_path):
    make = damaged(tmp_path, "none", lambda data: flipped(data, 15))
    assert [len(read(make(rank=rank, world_size=2, epoch_size=100))) for rank in range(2)] == [50, 50]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("counts", ["index", "scan"])
def test_it_gives_up_where_most_bytes_hold_no_record(tmp_path, counts, workers):
    make = damaged(tmp_path, counts, lambda data: data[:2400] + bytes(19_200) + data[21_600:], 1000, 1000)
    with pytest.raises(tfr.CorruptRecordError, match=r"Most of the data is bad .* The first was: .*a-00000"):
        load(make(batch_size=100), workers)


def test_a_gap_in_a_compressed_shard_is_weighed_against_its_plain_bytes(tmp_path):
    records = payloads(60, size=20_000)
    (tmp_path / "a").write_bytes(gzip.compress(flipped(frames(records), 0), 1))
    (tmp_path / "b").write_bytes(gzip.compress(flipped(frames(records), 0), 1))
    assert read(opened(tmp_path, on_error="skip")) == records[1:] * 2


def test_it_gives_up_where_most_shards_do_not_inflate(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(frames(payloads(100))))
    (tmp_path / "b").write_bytes(gzip.compress(b"")[:10] + b"\xff" * 10_000)
    with pytest.raises(tfr.CorruptRecordError, match="Most of the data is bad"):
        read(opened(tmp_path, on_error="skip"))


def test_it_gives_up_on_such_bytes_without_counts(tmp_path):
    make = damaged(tmp_path, "none", lambda data: data[:2400] + bytes(19_200) + data[21_600:], 1000, 1000)
    with pytest.raises(tfr.CorruptRecordError, match="Most of the data is bad"):
        read(make())


@pytest.mark.parametrize("options", [{}, {"scan": False}, {"num_epochs": None}, {"rank": 0, "world_size": 2}], ids=str)
def test_it_gives_up_on_features_that_suit_few_records(tmp_path, options):
    (tmp_path / "a").write_bytes(frames([example(0), b"", b"", b""] * 25))
    with pytest.raises(tfr.FeatureError, match=r'Most of the data is bad .*feature "id"'):
        ids(tfr.TFRecordDataset(tmp_path, {"id": "int64"}, on_error="skip", **options))


def test_it_does_not_give_up_on_a_bad_start_of_counted_data(tmp_path):
    (tmp_path / "a").write_bytes(flipped(frames([b"bad"]), 12) * 1200 + frames(payloads(1300)))
    dataset = opened(tmp_path, on_error="skip")
    assert (read(dataset), dataset.skipped) == (payloads(1300), 1200)
