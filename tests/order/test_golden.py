"""Orders and states of version 1. Users' runs and checkpoints depend on them: if one of these fails, mend the code."""

import itertools
import json
import zlib

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import ids, open_numbered, worker_iterator, write_numbered
from torch_tfrecord.order.plan import Plan, choose_interleaving
from torch_tfrecord.order.shares import Span

CASES = {
    "buffer alone": ({"shuffle_files": False}, None, ([1048, 1012, 1032, 1007], 1013062055)),
    "blocks": ({}, None, ([1136, 40, 768, 191], 350087194)),
    "gzip": ({}, "gzip", ([1120, 1102, 526, 500], 21628363)),
    "uncounted": ({"scan": False}, None, ([1124, 504, 1116, 503], 171260445)),
    "a rank": ({"rank": 1, "world_size": 3, "seed": 5}, None, ([690, 1227, 688, 86], 1766224130)),
    "cycling": ({"epoch_size": 3000}, None, ([1136, 40, 768, 191], 350087194)),  # of release 2: see CHANGELOG.md
    "endless": ({"num_epochs": None}, None, ([1136, 40, 768, 191], 860425502)),
}
LARGE = {(False, False): 3579750424, (False, True): 2719819181, (True, False): 2988200611}


def order_of(name, folder):
    """The first records of a second worker's second epoch, and a checksum of the first thousand."""
    options, compression, _ = CASES[name]
    files = write_numbered(folder, [300, 200, 0, 600, 400, 500], compression=compression)
    dataset = open_numbered(files, min_after_dequeue=50, **options)
    dataset.set_epoch(1)
    order = ids(itertools.islice(worker_iterator(dataset, 1, 2), 1000))
    return order[:4], zlib.crc32(json.dumps(order).encode())


@pytest.mark.parametrize("name", CASES)
def test_a_datasets_order(tmp_path, name):
    assert order_of(name, tmp_path) == CASES[name][2]


def large_digest(streamed, remote):
    interleaving = choose_interleaving(10**7, 3 * 10**10, 1000, 10_000, 8, streamed, remote)
    plan = Plan(np.zeros(1000, np.int64), np.full(1000, 10_000), interleaving, 1, 2)
    runs = itertools.chain.from_iterable(plan.runs([Span(0, 10**6, 2 * 10**6, 10**6)]))
    return zlib.crc32(json.dumps([run[1:4].tolist() for run in itertools.islice(runs, 500)]).encode())


@pytest.mark.parametrize("kind", LARGE)
def test_the_plan_of_large_data(kind):
    assert large_digest(*kind) == LARGE[kind]


def test_shuffles_order():
    assert list(tfr.shuffle(range(12), 4, seed=7)) == [4, 2, 1, 7, 8, 0, 3, 6, 5, 11, 9, 10]


def stored_dataset(folder):
    return open_numbered(write_numbered(folder, [10, 14]), min_after_dequeue=6, rank=1, world_size=2, seed=3)


STATE = """
{"version": 1, "rank": 1, "grain": 1, "on_error": "raise", "data": "3d9816bc6afa05ef", "seed": 3,
"min_after_dequeue": 6, "shuffle_files": true, "num_epochs": 1, "batch_size": null, "drop_last": false,
"remainder": "pad", "epoch_size": null, "filter": false, "world_size": 2, "num_workers": 1, "worker": 0, "deal": 2,
"lap": 2, "delivered": 4, "phase": 0, "step": 4, "lost": 0, "witness_step": 0, "witness_crc": 364071710}
"""
MIX_STATE = """
{"version": 1, "step": 4, "grain": 1, "deal": 2, "lap": 2, "seed": 0, "epoch_size": 24, "weights": [1.0],
"parts": {"0": {"version": 1, "rank": 1, "grain": 1, "on_error": "raise", "data": "3d9816bc6afa05ef",
"seed": 2059972274209645179, "min_after_dequeue": 6, "shuffle_files": true, "num_epochs": null, "batch_size": null,
"drop_last": false, "remainder": "pad", "epoch_size": null, "filter": false, "world_size": 2, "num_workers": 1,
"worker": 0, "deal": 2, "lap": 2, "delivered": 4, "phase": 0, "step": 4, "lost": 0, "witness_step": 0,
"witness_crc": 3685801704}}}
"""


def test_a_stored_state_still_loads(tmp_path):
    iterator = iter(stored_dataset(tmp_path))
    iterator.load_state_dict(json.loads(STATE))
    assert ids(iterator) == [8, 16, 3, 11, 17, 21, 0, 9]


def test_a_stored_state_of_a_mix_still_loads(tmp_path):
    iterator = iter(tfr.mix([stored_dataset(tmp_path)], [1], epoch_size=24))
    iterator.load_state_dict(json.loads(MIX_STATE))
    assert ids(iterator) == [3, 19, 18, 11, 23, 10, 16, 0]
