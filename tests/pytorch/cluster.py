"""All the ranks of a training job in one process.

Workers take turns here too, since a property test can afford real ones for only some of its examples.
"""

import copy
import itertools
import json
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from hypothesis import strategies as st

import torch_tfrecord as tfr
from tests.support import as_worker
from torch_tfrecord.pytorch import agreement

now_and_then = st.sampled_from([False] * 7 + [True])  # for `real_workers`


def _taking_turns(loader):
    """What torch's loader does with its workers, each of which has a copy of the dataset."""
    if not loader.num_workers:
        yield from loader.dataset
    iterators = []
    for worker in range(loader.num_workers):
        with as_worker(worker, loader.num_workers):
            iterators.append((worker, iter(copy.copy(loader.dataset))))
    while iterators:
        for worker, iterator in list(iterators):
            with as_worker(worker, loader.num_workers):
                message = next(iterator, None)
            if message is None:
                iterators.remove((worker, iterator))
            else:
                yield message


@contextmanager
def simulated_workers():
    """A worker leaves its batches unstacked for a real parent to finish, so here it is made to stack them itself."""
    with (
        mock.patch("torch.utils.data.DataLoader.__iter__", _taking_turns),
        mock.patch("torch_tfrecord.stages.pipeline.Pipeline.with_last_batch", lambda pipeline, **_: pipeline),
    ):
        yield


def run(make, ranks, workers, batch_size, state=None, steps=None, epoch=0, real_workers=False):
    """Each rank's batches, up to `steps`, and each rank's state after them. `make(rank, ranks)` gives a chain."""
    batches, states = [], []
    with nullcontext() if real_workers else simulated_workers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create|Skipped|This reader")
        for rank in range(ranks):
            loader = tfr.DataLoader(make(rank, ranks), batch_size, num_workers=workers)
            if state is not None:
                loader.load_state_dict(state)
            loader.set_epoch(epoch)
            batches.append(list(itertools.islice(loader, steps)))
            states.append(json.loads(json.dumps(loader.state_dict())))
    return batches, states


@contextmanager
def shared_store():
    """Stands in for a process group, and gives a function that calls `function(rank)` for all ranks side by side.

    They are threads, of which one runs at a time: another gets its turn whenever that one waits or ends."""
    store, turn = dist.HashStore(), threading.Lock()

    def sleep(seconds):
        turn.release()
        time.sleep(seconds)
        turn.acquire()

    def side_by_side(function, ranks):
        def in_turn(rank):
            with turn:
                return function(rank)

        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(in_turn, range(ranks)))

    with (
        simulated_workers(),
        mock.patch.object(agreement, "is_possible", lambda world_size: True),
        mock.patch.object(agreement, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=sleep)),
        mock.patch.object(agreement.internals, "group_store", lambda prefix: dist.PrefixStore(prefix, store)),
        mock.patch.dict(agreement._iterations, clear=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield side_by_side, store


class Job(NamedTuple):
    """What all ranks of a job with streams got. A step is a list of rows, and a row has a list for each key."""

    steps: list
    states: list


def rows_of(batch):
    """Without padding, which depends on the other rows of the batch."""
    columns = {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}
    for key in [key for key in columns if f"{key}_length" in columns]:
        columns[key] = [row[:length] for row, length in zip(columns[key], columns.pop(f"{key}_length"), strict=True)]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def run_streams(make, ranks, workers, batch_size, state=None, seek=None, steps=None, epoch=0, **options):
    """Runs a job whose loaders have `global_batch_size=` among their `options`, for up to so many `steps`."""
    per_step = options["global_batch_size"] // ranks // batch_size

    def one_rank(rank):
        loader = tfr.DataLoader(make(rank, ranks), batch_size, num_workers=workers, **options)
        if state is not None:
            loader.load_state_dict(state)
        loader.set_epoch(epoch)
        if seek is not None:
            loader.seek(seek)
        batches = list(map(rows_of, itertools.islice(loader, steps and steps * per_step)))
        assert {len(batch) for batch in batches} <= {batch_size}
        slices = [sum(batches[at : at + per_step], []) for at in range(0, len(batches), per_step)]  # noqa: RUF017
        return slices, json.loads(json.dumps(loader.state_dict()))

    with shared_store() as (side_by_side, _):
        slices, states = zip(*side_by_side(one_rank, ranks), strict=True)
    return Job([[row for own in step for row in own] for step in zip(*slices, strict=True)], list(states))


def run_together(make, ranks, workers, batch_size, state=None, steps=None, epoch=0):
    """As `run`, for ranks that must hear from each other."""

    def one_rank(rank):
        loader = tfr.DataLoader(make(rank, ranks), batch_size, num_workers=workers)
        if state is not None:
            loader.load_state_dict(state)
        loader.set_epoch(epoch)
        return list(itertools.islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))

    with shared_store() as (side_by_side, _):
        return tuple(map(list, zip(*side_by_side(one_rank, ranks), strict=True)))
