"""The shuffle buffer and its input, against `tfr.shuffle` over plain lists."""

import bz2
import itertools
import os
import random
import shutil
import threading
from contextlib import closing

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import example, frame, ids, write_numbered
from torch_tfrecord.formats.tfrecord import TFRecordFormat
from torch_tfrecord.native import codes, core
from torch_tfrecord.order.hashing import BUFFER, derive
from torch_tfrecord.order.plan import Interleaving, Run
from torch_tfrecord.order.uncounted import ShardPart
from torch_tfrecord.reading.buffer import CountedInterleave, ShuffleBuffer, UncountedInterleave, take_from
from torch_tfrecord.reading.cursor import Framing
from torch_tfrecord.reading.open_shards import NativeShards, OpenShards
from torch_tfrecord.records import NUMBER, PASS, SHARD
from torch_tfrecord.storage.patterns import find_shards

KEY = derive(BUFFER, 0)  # of tfr.shuffle with its default seed
SIZES = [700, 0, 450, 1, 900]


def write(folder, compression):
    """The native reader does not read bzip2, so all its records come through cursors."""
    files = write_numbered(folder, SIZES, compression=None if compression == "bzip2" else compression)
    for path in folder.iterdir() if compression == "bzip2" else ():
        path.write_bytes(bz2.compress(path.read_bytes()))
    return files


def open_shards_of(files, slots, rng, scan=True):
    format = TFRecordFormat(find_shards(files))
    format.count(scan)
    cutting = codes.Cutting(1, rng.randint(1, 200))
    pipeline = core.Pipeline(len(SIZES), slots, rng.randrange(3), cutting, None, None)
    return pipeline, OpenShards(pipeline, NativeShards(pipeline, format), False, False, lambda: None, 1)


def rest_of(pipeline, buffer):
    """The shard, number and pass of each record. All that was taken is kept to the end, and must not have changed."""
    found = []
    for records, _ in list(iter(lambda: take_from(pipeline, [buffer]), None)):
        for row, (shard, number, pass_number) in enumerate(records.table[:, [SHARD, NUMBER, PASS]].tolist()):
            record = sum(SIZES[:shard]) + number
            assert records.payload(row) == example(record, record % 7)
            found.append((shard, number, pass_number))
    return found


@pytest.mark.parametrize("compression", [None, "gzip", "bzip2"])
@pytest.mark.parametrize("slots", [0, 7, 150, 5000])
def test_a_buffer_resumes_anywhere_in_a_plan_of_scattered_records(tmp_path, compression, slots):
    files, rng = write(tmp_path, compression), random.Random(slots)
    everything = [(shard, number, 3) for shard, size in enumerate(SIZES) for number in range(size)]
    places = sorted(rng.sample(everything, 500))
    runs = [Run(shard % 2, shard, number, number + 1, number + 1, False, 3) for shard, number, _ in places]
    expected = list(tfr.shuffle(places, slots))

    def plan(skip):
        return (np.array(runs[start : start + 64], np.int64) for start in range(skip, len(runs), 64))

    for step in (0, 1, 130, 349, 350, 499, 500):
        pipeline, shards = open_shards_of(files, slots, rng)
        with closing(shards):
            interleave = CountedInterleave(plan, len(runs), len(runs), shards, lambda _: iter([(0, len(runs))]))
            buffer = ShuffleBuffer(pipeline, interleave, KEY, slots, True)
            buffer.start(step, step)
            assert rest_of(pipeline, buffer) == expected[step:]


def in_turns(parts, open_shards, run, pass_number):
    waiting = [
        iter([(shard, n, pass_number) for n in range(residue, SIZES[shard], step)])
        for shard, residue, step, *_ in parts
    ]
    ring, waiting = waiting[:open_shards], waiting[open_shards:]
    while ring:
        shard = ring.pop(0)
        turn = list(itertools.islice(shard, run))
        yield from turn
        if len(turn) == run:
            ring.append(shard)
        elif waiting:
            ring.append(waiting.pop(0))


@pytest.mark.parametrize("compression", [None, "gzip", "bzip2"])
@pytest.mark.parametrize("seed", range(8))
def test_uncounted_shards_take_turns_and_parts_keep_to_their_records(tmp_path, compression, seed):
    files, rng = write(tmp_path, compression), random.Random(seed)
    open_shards, run, size = rng.choice((1, 2, 3, 16)), rng.choice((4, 7, 50, 450)), rng.choice((None, 2100, 2300))
    whole = [ShardPart(shard, 0, 1) for shard in rng.sample(range(len(SIZES)), len(SIZES))]
    passes = [whole, [ShardPart(0, rng.randrange(3), 3)], [ShardPart(4, 600, 70_000)], whole[:2]]
    inputs = [place for number, parts in enumerate(passes) for place in in_turns(parts, open_shards, run, number)]
    pipeline, shards = open_shards_of(files, 20, rng, scan=False)
    with closing(shards):
        interleave = UncountedInterleave(
            iter(passes), Interleaving(0, open_shards, run, True), shards, None, size, False
        )
        buffer = ShuffleBuffer(pipeline, interleave, KEY, 20, True)
        buffer.start()
        assert rest_of(pipeline, buffer) == list(tfr.shuffle(inputs[:size], 20))


def test_resuming_uncounted_data_just_after_a_huge_record_asks_for_little_memory(tmp_path):
    """Thousands like the huge one would fit nowhere."""
    path, size = tmp_path / "shard", 4097
    path.write_bytes(b"".join(frame(example(n, 40 * 2**20 if n == size - 1 else 0)) for n in range(3 * size)))
    dataset = tfr.TFRecordDataset(path, {"id": "int64"}, scan=False, batch_size=size)
    for done in (1, 2):
        first, resumed = iter(dataset), iter(dataset)
        assert ids(itertools.islice(first, done)) == list(range(done * size))
        resumed.load_state_dict(first.state_dict())
        assert ids(resumed) == list(range(done * size, 3 * size))


def test_a_second_thread_is_kept_out_of_a_pipeline_that_is_at_work(tmp_path):
    core = pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")
    path, none = tmp_path / "lines", np.empty(0, np.int64)
    path.write_bytes(b"a\n" * 10**6)
    stamp = path.stat().st_size, path.stat().st_ino, path.stat().st_mtime_ns
    pipeline = core.Pipeline(1, 0, 0, codes.Cutting(1, 1), None, None)
    pipeline.begin(0, 0, none, 2**60, -1)  # every record is dropped, so a chunk is never ready
    pipeline.add_shard(0, os.fsencode(path), *stamp, 0, Framing(codes.LINES, 0, 0, 100), -1, none, 1, False)
    pipeline.add_runs(np.array([Run(0, 0, 0, 10**6, 10**6, True, 0)] * 10**4, np.int64), 0, 1)
    done = threading.Event()

    def work():
        while not done.is_set():
            pipeline.wait()

    first = threading.Thread(target=work, daemon=True)
    first.start()
    try:
        for call in pipeline.status, pipeline.take, lambda: pipeline.stop_at(2**60):
            with pytest.raises(RuntimeError, match="Two threads"):
                while first.is_alive():
                    call()
    finally:
        done.set()
        first.join()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_shard_that_is_replaced_is_noticed_in_the_next_pass(tmp_path, compression):
    files = write_numbered(tmp_path, [3000] * 3, compression=compression)
    batches = iter(tfr.TFRecordDataset(files, ["id"], batch_size=10, num_epochs=None, threads=0))
    next(batches)
    os.replace(shutil.copy(tmp_path / "part-000", tmp_path / "copy"), tmp_path / "part-000")
    with pytest.raises(tfr.DataError, match=r"part-000.*changed"):
        list(itertools.islice(batches, 2000))
