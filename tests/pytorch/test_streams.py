"""`global_batch_size=`, `streams=`, `step`, `seek` and `records`, by example. See also test_stream_properties.py."""

import copy
import gzip
import io
import itertools
import os
import random
import threading
import zlib
from collections import Counter

import numpy as np
import PIL.Image
import pytest
import torch

import torch_tfrecord as tfr
from tests.pytorch.cluster import rows_of, run_streams, simulated_workers
from tests.stages import chains
from tests.support import encode, example, frame, ids, native_threads, open_numbered, steps, write_numbered
from torch_tfrecord.index import scan

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
needs_core = pytest.mark.skipif(tfr.backend() != "native", reason="only the C core has lanes and bookmarks")


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [70, 50, 120])


def is_kept(sample):
    return sample["id"] % 3 > 0


def noisy(sample, rng):
    return sample | {"noise": rng.integers(2**40)}


def doubled(batch):
    return batch | {"id": 2 * batch["id"]}


STAGES = {
    "plain": lambda dataset: dataset,
    "map": lambda dataset: dataset.map(noisy, rng=True),
    "shuffle": lambda dataset: dataset.shuffle(30),
    "filter": lambda dataset: dataset.filter(is_kept),
}


def make(files, stage="plain", batch_size=6, loader=(), **options):
    dataset = STAGES[stage](open_numbered(files, **{"min_after_dequeue": 40} | options))
    return tfr.DataLoader(dataset, batch_size, **{"global_batch_size": 12, "streams": 4} | dict(loader))


# What a global batch is


def test_a_global_batch_is_a_part_of_each_stream_end_to_end(files):
    loader = make(files, batch_size=12, min_after_dequeue=0)
    assert len(loader) == 20
    assert steps(loader) == [
        [60 * stream + 3 * step + at for stream in range(4) for at in range(3)] for step in range(20)
    ]
    assert steps(make(files, batch_size=2, min_after_dequeue=0, rank=1, world_size=3))[:3] == [
        [61, 62],
        [120, 121],
        [64, 65],
    ]


@pytest.mark.parametrize(("size", "streams"), [(768, 64), (96, 48), (100, 50), (67, 1), (5, 5)])
def test_the_default_is_the_largest_divisor_up_to_64(files, size, streams):
    assert make(files, batch_size=1, loader={"global_batch_size": size, "streams": None}).streams == streams


@pytest.mark.parametrize("buffer", [{"min_after_dequeue": 40}, {"shuffle": 40}])
def test_the_streams_divide_a_buffer(files, buffer):
    dataset = open_numbered(files, shuffle_files=False, min_after_dequeue=buffer.get("min_after_dequeue", 0))
    loader = tfr.DataLoader(dataset.shuffle(buffer.get("shuffle", 0)), 4, global_batch_size=4)
    early = np.array([steps(loader) for _ in range(10)]) - np.arange(60)[:, None] - np.arange(4) * 60
    assert early.max() == 10
    assert (early[..., 0] != early[..., 1]).any()  # each has draws of its own


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"batch_size": 4, "batch_transform": doubled}, {}])
def test_the_dataset_may_make_the_batches_or_nobody(files, batching):
    loader = tfr.DataLoader(
        open_numbered(files, min_after_dequeue=40, **batching), None, global_batch_size=12, streams=4
    )
    assert ids(loader) == [number * len(batching or "1") for number in ids(make(files))]
    assert len(loader) == (60 if batching else 240)


def test_batches_inside_a_stream_may_be_taken_apart_again(files):
    def maker(rank, ranks):
        batches = open_numbered(files, min_after_dequeue=9, rank=rank, world_size=ranks).batch(7)
        return batches.flat_map(lambda batch: [{"id": number, "top": batch["id"].max()} for number in batch["id"]])

    one, other = (run_streams(maker, *layout, global_batch_size=12).steps for layout in [(1, 0, 12), (3, 2, 2)])
    assert one == other
    assert sorted(row["id"] for step in one for row in step) == list(range(240))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("options", [{"streams": 1}, {}, {"collate_fn": tfr.collate, "num_workers": 3}])
def test_real_workers_change_nothing_and_may_persist(files, stage, options):
    options = {"num_workers": 2, "persistent_workers": True} | options
    loader, alone = (
        make(files, stage, loader=options),
        make(files, stage, loader={"streams": options.get("streams", 4)}),
    )
    for _ in range(2):
        assert list(map(rows_of, loader)) == list(map(rows_of, alone))
    whole = (alone.set_epoch(2), steps(alone))[1]
    assert steps(itertools.islice(loader, 27)) == whole[:27]
    resumed = make(files, stage, loader=options)
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == whole[27:]


def test_spawned_workers_and_a_device_change_nothing(files):
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "device": "cpu", "timeout": 60}
    assert steps(make(files, "filter", loader=options)) == steps(make(files, "filter"))


def with_process(sample):
    return sample | {"process": os.getpid()}


@pytest.mark.parametrize(("streams", "after"), [(1, None), (4, None), (4, is_kept)])
def test_workers_share_the_calls_of_a_map(files, streams, after):
    chain = open_numbered(files, min_after_dequeue=9).map(with_process)
    loader = tfr.DataLoader(
        chain.filter(after) if after else chain, 6, num_workers=2, global_batch_size=12, streams=streams
    )
    first, second = Counter(torch.cat([batch["process"] for batch in loader]).tolist()).values()
    assert first == second


def test_a_last_map_sees_only_what_its_rank_keeps(files):
    seen = []
    chain = open_numbered(files, rank=2, world_size=3).map(lambda sample: seen.append(int(sample["id"])) or sample)
    assert ids(tfr.DataLoader(chain, 2, global_batch_size=12, streams=2)) == seen


@pytest.mark.parametrize("threads", [None, 3])
def test_a_function_runs_in_threads_only_if_asked_and_in_no_more(files, threads):
    names, lock, at_once = set(), threading.Semaphore(threads or 1), []

    def note(sample):
        at_once.append(lock.acquire(blocking=False))
        names.add(threading.current_thread().name)
        lock.release()
        return True

    list(make(files, filter=note, threads=threads, loader={"streams": 12}))
    assert names == {"torch_tfrecord" if threads else threading.current_thread().name}
    assert all(at_once)


@pytest.mark.parametrize("workers", [0, 2])
def test_random_crops_are_the_same_on_any_layout(tmp_path, workers):
    def photo(number):
        file = io.BytesIO()
        PIL.Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 24, 3), np.uint8)).save(file, "PNG")
        return {"id": number, "image": file.getvalue()}

    paths = tfr.write_shards(tmp_path / "photos", map(photo, range(31)))

    def maker(rank, ranks, **options):
        features = {"image": tfr.RandomResizedCrop(4, flip=True)}
        return tfr.TFRecordDataset(paths, features, min_after_dequeue=5, rank=rank, world_size=ranks, **options)

    sizes = {"global_batch_size": 12, "streams": 2}
    whole = run_streams(maker, 3, workers, 2, **sizes).steps
    masked = run_streams(lambda *place: maker(*place, remainder="mask"), 1, workers, 12, **sizes).steps
    assert [[{"image": row["image"]} for row in step] for step in masked] == whole


def test_an_index_changes_nothing_where_a_scan_had_counted(tmp_path):
    paths = tfr.write_shards(tmp_path / "a", ({"id": number} for number in range(5000)), num_shards=3)
    indexed = make(paths)
    whole = steps(indexed)
    indexed.set_epoch(0)
    indexed.seek(100)
    (tmp_path / "a.index.json").unlink()
    scanned = make(paths)
    assert steps(scanned) == whole
    scanned.load_state_dict(indexed.state_dict())
    assert steps(scanned) == whole[200:]


@pytest.mark.parametrize("format", ["tfrecord", "csv", "fixed", "text"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_remote_files_are_counted_where_local_ones_would_be(tmp_path, monkeypatch, format, compression):
    import fsspec

    files, memory = write_numbered(tmp_path, [70, 50], format, compression), fsspec.filesystem("memory")
    for path in tmp_path.iterdir():
        memory.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    assert steps(make(f"memory://{tmp_path.name}/part-*", format=format)) == steps(make(files, format=format))
    monkeypatch.setattr(scan, "PLAIN_LIMIT", 100)
    assert steps(make(f"memory://{tmp_path.name}/part-*", format=format)) == steps(make(files, format=format))
    memory.rm(f"/{tmp_path.name}", recursive=True)


# The end of an epoch


@pytest.mark.parametrize("records", [1, 5, 12, 13, 35])
@pytest.mark.parametrize("stage", ["plain", "shuffle"])
def test_the_last_global_batch_is_filled_marked_or_dropped(tmp_path, records, stage):
    files, whole = write_numbered(tmp_path, [records]), -(-records // 12)
    padded = ids(loader := make(files, stage))
    assert (set(padded), len(padded), len(loader)) == (set(range(records)), 12 * whole, 2 * whole)
    masked = [row for batch in make(files, stage, remainder="mask") for row in rows_of(batch)]
    assert sorted(row["id"] for row in masked if row["_valid"]) == list(range(records))
    for loader in make(files, stage, remainder="drop"), make(files, stage, loader={"drop_last": True}):
        kept = ids(loader)
        assert len(kept) == 6 * len(loader) == records // 12 * 12
        assert len(set(kept)) == len(kept) or (loader.drop_last and stage == "shuffle")  # which mixes its padding in


@pytest.mark.parametrize("workers", [0, 2])
def test_a_filter_that_keeps_nothing_or_one_record_ends_at_once(files, workers):
    for wanted in [], [239]:
        loader = make(files, filter=lambda sample: sample["id"] in wanted, loader={"num_workers": workers})  # noqa: B023
        assert ids(loader) == wanted * 12


@pytest.mark.parametrize("options", [{}, {"min_after_dequeue": 0}, {"scan": False}])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_short_epochs_come_to_every_record(tmp_path, compression, options):
    loader = make(write_numbered(tmp_path, [70, 50, 120], compression=compression), epoch_size=60, **options)
    assert {number for _ in range(40) for number in ids(loader)} == set(range(240))


# Epochs, step, seek and records


def test_epochs_follow_each_other_and_a_peek_is_none(files):
    loader, numbered = make(files), make(files)
    for epoch, taken in enumerate([None, 5, 2, None, None, None]):
        numbered.set_epoch(epoch)
        assert steps(itertools.islice(loader, 1)) == steps(itertools.islice(numbered, 1))
        assert steps(itertools.islice(loader, taken)) == steps(itertools.islice(numbered, taken))


@pytest.mark.parametrize("stage", STAGES)
def test_step_counts_whole_global_batches_through_a_resume(files, stage):
    loader = make(files, stage, 4)
    assert loader.step == 0
    assert [loader.step for _ in itertools.islice(loader, 8)] == [0, 0, 1, 1, 1, 2, 2, 2]
    state, whole = loader.state_dict(), ids(make(files, stage))
    for batch_size, first in (4, 32), (6, 24):  # inside a global batch, another layout starts it again
        resumed = make(files, stage, batch_size)
        resumed.load_state_dict(state)
        assert resumed.step == 2
        assert ids(resumed) == whole[first:]
        assert resumed.step == len(whole) // 12
        assert resumed.state_dict()["epoch"] == 1
    loader.set_epoch(1)
    assert loader.step == 0


@pytest.mark.parametrize("stage", STAGES)
def test_a_seek_is_for_the_next_iteration_of_the_epoch_that_is_set(files, stage):
    loader, other = make(files, stage, 12), make(files, stage, 12)
    other.set_epoch(3)
    whole = steps(other)
    loader.seek(7)
    loader.set_epoch(3)
    assert (loader.step, loader.state_dict()["epoch"]) == (7, 3)
    assert steps(itertools.islice(loader, 1)) == whole[7:8]
    assert steps(itertools.islice(loader, 3)) == whole[7:10]
    assert steps(loader) == whole
    loader.seek(2)
    assert steps(copy.deepcopy(loader)) == steps(loader) == whole[2:]
    loader.seek(len(whole))
    assert steps(loader) == []


def test_seek_and_records_go_by_the_epoch_of_a_state_that_was_just_loaded(files):
    loader = make(files, batch_size=12, with_keys=True)
    loader.set_epoch(1)
    whole = list(loader)
    list(itertools.islice(loader, 3))
    state = loader.state_dict()
    for earlier, later in (0, None), (None, 0), (None, 1), (2, 1), (2, None):
        resumed = make(files, batch_size=12)
        if earlier is not None:
            resumed.set_epoch(earlier)
        resumed.load_state_dict(state)
        assert resumed.records(4) == whole[4]["_key"]
        resumed.seek(5)
        if later is not None:
            resumed.set_epoch(later)
        if (earlier, later) == (2, None):
            with pytest.raises(ValueError, match=r"end of epoch 1, but set_epoch\(2\)"):
                iter(resumed)
        else:
            assert steps(resumed) == steps(whole[5:])
    resumed.load_state_dict(state)
    resumed.set_epoch(0)
    assert resumed.records(4) == make(files).records(4) != whole[4]["_key"]


@pytest.mark.parametrize("batch_size", [3, 6])
@pytest.mark.parametrize("step", [0, 4])
def test_a_peek_on_one_rank_costs_a_resumed_job_no_batch(files, step, batch_size):
    loaders = [make(files, "plain", batch_size, rank=rank, world_size=2) for rank in range(2)]
    for loader in loaders:
        loader.seek(step)
    next(iter(loaders[0]))
    resumed = make(files, "plain", batch_size, rank=1, world_size=2)
    resumed.load_state_dict([loader.state_dict() for loader in loaders])
    assert steps(resumed) == steps(loaders[1])


def test_a_seek_inside_the_loop_needs_another_loop(files):
    loader, whole = make(files, "filter", 12), steps(make(files, "filter", 12))
    with pytest.raises(RuntimeError, match="leave the loop"):
        for _ in loader:
            if loader.step == 3:
                loader.seek(9)
    assert steps(loader) == whole[9:]


def test_a_seek_past_the_end_is_refused_where_the_end_is_known(files):
    with pytest.raises(ValueError, match=r"seek\(21\) is past the end.* 0 to 19"):
        make(files).seek(21)
    (loader := make(files, "filter")).seek(10**9)
    assert steps(loader) == []


def test_arithmetic_reads_only_what_a_buffer_holds_and_a_replay_starts_at_the_state(tmp_path):
    files, calls = write_numbered(tmp_path, [24_000]), []

    def counted(stage):
        chain = open_numbered(files, min_after_dequeue=40).map(lambda sample: calls.append(1) or sample)
        return tfr.DataLoader(stage(chain), 12, global_batch_size=12, streams=4)

    def calls_for_first_batch(loader):
        calls.clear()
        next(iter(loader))
        return len(calls)

    for stage in (
        lambda chain: chain.shuffle(40),
        lambda chain: tfr.mix([chain, chain]),
        lambda one: tfr.mix([one], [1]),
    ):
        (loader := counted(stage)).seek(1500)
        assert calls_for_first_batch(loader) < 600
    loader = counted(STAGES["filter"])
    loader.seek(1000)
    assert calls_for_first_batch(loader) > 17_000
    list(itertools.islice(loader, 50))
    resumed = counted(STAGES["filter"])
    resumed.load_state_dict(loader.state_dict())
    resumed.seek(1060)
    assert calls_for_first_batch(resumed) < 3000


@pytest.mark.parametrize("stage", STAGES)
def test_records_are_the_keys_of_the_batches_and_do_not_move_the_loader(files, stage):
    loader, keys = make(files, stage, 12, with_keys=True), []
    for epoch in range(2):
        for step, batch in enumerate(loader):
            keys.append(batch["_key"])
            if step % 6 == 1:
                assert [loader.records(at) for at in (step - 1, step)] == keys[-2:]
        assert loader.records(step) == keys[-1]
        assert loader.state_dict()["epoch"] == epoch + 1
    other = make(files, stage, 2, rank=2, world_size=3)
    assert other.records(1) == keys[1]


def test_records_names_each_record_of_packed_rows_once_and_in_order(tmp_path):
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [100]), chains.SPECS, min_after_dequeue=9)
    loader = tfr.DataLoader(dataset.flat_map(chains.in_pairs).pack(7, ["tokens"]), 6, global_batch_size=6, streams=2)
    tokens = next(itertools.islice(loader, 2, None))["tokens"]
    assert loader.records(2) == [
        f"{tmp_path}/part-0:{number}" for number in dict.fromkeys((tokens // 100).flatten().tolist())
    ]


# Errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 5}, r"batch_size=5 times 1 rank must.*batch_size=4 or 6\. Or pass global_batch_size=10 or 15"),
        ({"batch_size": 2, "rank": 0, "world_size": 4}, r"batch_size=1 or 3, or run on 3 or 6 ranks.*=8 or 16"),
        ({"batch_size": 5, "rank": 0, "world_size": 5}, r"run on 4 or 6 ranks, with a batch_size that fits.*=25,"),
        (
            {"loader": {"streams": 5}},
            r"streams=5 must divide global_batch_size=12. Pass streams=4 or 6, or .*=10 or 15",
        ),
        ({"loader": {"global_batch_size": None}}, "Pass global_batch_size= with it"),
        ({"loader": {"global_batch_size": 0}}, "global_batch_size must be"),
        ({"loader": {"global_batch_size": 2**60}}, r"up to 2\*\*32"),
        ({"remainder": "keep"}, 'Pass remainder="mask"'),
        ({"stage": "filter", "remainder": "drop"}, "cannot even out"),
        ({"min_after_dequeue": 0, "loader": {"global_batch_size": 36}}, "240 unshuffled items do not divide.* of 36"),
    ],
)
def test_what_cannot_be_met_is_refused_with_the_nearest_that_can(files, options, message):
    with pytest.raises(ValueError, match=message):
        make(files, **options)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda one: one.bucket("id", batch_size=4), r"bucket\(\) makes batches of any size"),
        (lambda one: tfr.mix([one.bucket("id", batch_size=4)]), r"bucket\(\)"),
        (lambda one: one.batch(4).shuffle(5), r"only map\(\) may follow"),
        (lambda one: one.batch(4).with_epoch_size(5), r"only map\(\) may follow"),
        (lambda one: tfr.mix([one.batch(4)]), r"only map\(\) may follow"),
        (lambda one: one.batch(4).map(noisy, rng=True), "would change with batch_size"),
    ],
)
def test_chains_that_depend_on_the_batch_size_are_refused(files, stages, message):
    with pytest.raises(ValueError, match=message):
        tfr.DataLoader(stages(open_numbered(files)), None, global_batch_size=12)


def test_the_new_members_need_a_global_batch_size(files):
    loader = tfr.DataLoader(open_numbered(files), 4)
    for call in loader.seek, loader.records:
        with pytest.raises(ValueError, match="needs global_batch_size="):
            call(1)
    with pytest.raises(AttributeError, match="needs global_batch_size="):
        _ = loader.step


def test_ranks_that_cannot_agree_on_the_end_are_refused_and_unmarked_repeats_are_told(files):
    with pytest.raises(ValueError, match="init_process_group"):
        iter(make(files, "filter", rank=0, world_size=2))
    with pytest.warns(UserWarning, match='repeat items until all have.*"mask"'):
        make(files, "filter", min_after_dequeue=0)


def test_a_state_that_does_not_fit_says_why(files, tmp_path):
    list(itertools.islice(loader := make(files), 5))
    state, plain = loader.state_dict(), tfr.DataLoader(loader.dataset, 6)
    refusals = {
        r"streams=4 \(now 2\)": make(files, loader={"streams": 2}),
        r"global_batch_size=12 \(now 24\)": make(files, loader={"global_batch_size": 24}),
        r"min_after_dequeue=40 \(now 39\)": make(files, min_after_dequeue=39),
        r"drop_last=None \(now True\)": make(files, loader={"drop_last": True}),
        "data has changed": make(tmp_path / "part-000"),
        "taken with global_batch_size=": plain,
    }
    for message, other in refusals.items():
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="taken without global_batch_size="):
        loader.load_state_dict(plain.state_dict())
    list(itertools.islice(loader, 9))
    with pytest.raises(ValueError, match="not the states of one training job"):
        loader.load_state_dict([state, loader.state_dict()])


@pytest.mark.parametrize("stage", ["plain", "shuffle"])
@pytest.mark.parametrize("workers", [0, 2])
def test_damage_is_an_error_after_the_steps_before_it_or_is_skipped(tmp_path, stage, workers):
    files, options = write_numbered(tmp_path, [240]), {"shuffle_files": False, "loader": {"num_workers": workers}}
    whole = steps(make(files, stage, **options))
    data = bytearray((tmp_path / "part-000").read_bytes())
    data[len(encode("tfrecord", range(171))) - 1] ^= 1
    (tmp_path / "part-000").write_bytes(data)
    found = []
    with pytest.raises(tfr.CorruptRecordError, match="record 170"), simulated_workers():
        found.extend(batch["id"].tolist() for batch in make(files, stage, **options))
    assert len(found) >= 18 and found == whole[: len(found)]
    with pytest.warns(UserWarning, match="Skipped"):
        expected = ids(make(files, stage, on_error="skip", shuffle_files=False))
        assert ids(loader := make(files, stage, on_error="skip", **options)) == expected
    assert (set(expected), len(expected), loader.stats()["skipped"]) == (set(range(240)) - {170}, 240, 1)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("options", [{}, {"keys": ["id"]}])
def test_every_streams_skipped_records_are_counted_before_a_filter(tmp_path, options):
    records = [bytearray(frame(example(number))) for number in range(240)]
    for number in 1, 61, 121, 181:  # one at the head of each stream
        records[number][-1] ^= 1
    (tmp_path / "part").write_bytes(b"".join(records))
    dataset = open_numbered(tmp_path / "part", on_error="skip", remainder="pad", threads=0).filter(is_kept, **options)
    loader = tfr.DataLoader(dataset, batch_size=4, global_batch_size=4)
    list(loader)
    assert loader.stats()["skipped"] == 4


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:This reader")
@pytest.mark.parametrize("options", [{}, {"scan": False}])
def test_skipping_gives_up_on_mostly_bad_data_but_not_on_one_bad_stream(tmp_path, options):
    def loader(damaged):
        records = [bytearray(frame(example(number))) for number in range(240)]
        for number in damaged:
            records[number][-1] ^= 1
        for shard in range(4):
            (tmp_path / f"part-{shard}").write_bytes(b"".join(records[60 * shard : 60 * shard + 60]))
        return make(tmp_path, on_error="skip", shuffle_files=False, **options)

    assert set(ids(loader(range(60, 115)))) == set(range(240)) - set(range(60, 115))
    with pytest.raises(tfr.DataError, match="Most of the data is bad"):
        list(loader(number for number in range(240) if number % 3))


@pytest.mark.parametrize("stage", STAGES)
def test_an_iteration_that_is_dropped_leaves_no_thread(files, stage):
    before = threading.active_count(), native_threads()
    next(iter(make(files, stage, threads=2)))
    assert (threading.active_count(), native_threads()) == before


# gzip


@needs_core
@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_streams_in_one_compressed_shard_inflate_it_about_once(tmp_path, compress):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    def write(first):
        rng = random.Random(first)
        records = (example(first + number) + b"\x12" + b"\xe8\x07" + rng.randbytes(1000) for number in range(16_000))
        (tmp_path / "part").write_bytes(compress(b"".join(map(frame, records)), 1))

    if not os.path.exists("/proc/self/io"):
        pytest.skip("the system does not count the bytes that are read")
    for first in 20_000, 40_000:  # a file that is written anew has no bookmarks
        write(first)
        loader, costs = make(tmp_path / "part", batch_size=32, loader={"global_batch_size": 32, "streams": 32}), []
        for _ in range(2):
            before = bytes_read()
            assert sorted(ids(loader)) == list(range(first, first + 16_000))
            costs.append((bytes_read() - before) / (tmp_path / "part").stat().st_size)
        assert costs[0] < 3 and costs[1] < 1.8  # with no bookmarks, 16


# Users' runs and checkpoints depend on these. If one fails, mend the code.

STORED = {
    "version": 3,
    "epoch": 1,
    "loader": """{"setting":{"data":"72aeffc5ea32eb00","seed":0,"min_after_dequeue":200,"shuffle_files":true,
"num_epochs":1,"epoch_size":null,"remainder":"pad","filter":true,"stages":["filter"],"global_batch_size":6,"streams":2,
"sources":[["5bc84e3a7d35eb67",false]]},"step":30,"batches":0,"layout":[1,6],"places":[
[0,[63,null,{"delivered":92,"phase":0,"upstream":{"step":92,"lost":0,"checked_step":85,"checksum":2414808124,
"attempt":0}}]],[1,[63,null,{"delivered":91,"phase":0,"upstream":{"step":91,"lost":0,"checked_step":85,
"checksum":220900968,"attempt":0}}]]]}""",
}


def test_the_order_and_a_stored_state_stay_as_they_are(tmp_path):
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [900, 1500, 600]), chains.SPECS, min_after_dequeue=200)
    packed = tfr.mix([dataset.pack(9, ["tokens"]), dataset.pack(9, ["tokens"], split=False)]).shuffle(20)
    loaders = [tfr.DataLoader(chain, 6, global_batch_size=6, streams=2) for chain in (dataset, packed)]
    orders = [zlib.crc32(str([batch["tokens"].tolist() for batch in loader]).encode()) for loader in loaders]
    assert orders == [3564213309, 3211247608]
    resumed = tfr.DataLoader(dataset.filter(is_kept), 6, global_batch_size=6, streams=2)
    resumed.load_state_dict(STORED)
    assert next(iter(resumed))["id"].tolist() == [146, 223, 1114, 634, 2108, 1895]
