"""A whole job in one process. Property tests cannot afford real workers, so they take turns here."""

import copy
import itertools
import json
import warnings
from unittest import mock

import torch_tfrecord as tfr
from tests.support import as_worker


def _taking_turns(loader):
    """What torch's loader does with its workers, each of which has a copy of the dataset."""
    streams = []
    for worker in range(loader.num_workers):
        with as_worker(worker, loader.num_workers):
            streams.append((worker, iter(copy.copy(loader.dataset))))
    while streams:
        for worker, stream in list(streams):
            with as_worker(worker, loader.num_workers):
                bundle = next(stream, None)
            if bundle is None:
                streams.remove((worker, stream))
            else:
                yield bundle


def simulated_workers():
    """Stand-ins for batches become tensors only on the way to a real parent, so none are made."""
    return (
        mock.patch("torch.utils.data.DataLoader.__iter__", _taking_turns),
        mock.patch("torch_tfrecord.stages.pipeline.Pipeline.deferring", lambda pipeline: pipeline),
    )


def run(make, ranks, workers, batch_size, state=None, steps=None, epoch=0):
    """Each rank's batches, up to `steps`, and each rank's state after them. `make(rank, ranks)` gives a chain."""
    turns, undeferred = simulated_workers()
    batches, states = [], []
    with turns, undeferred, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create|For this chain, one rank's state|Skipped|This r")
        for rank in range(ranks):
            loader = tfr.DataLoader(make(rank, ranks), batch_size, num_workers=workers)
            if state is not None:
                loader.load_state_dict(state)
            loader.set_epoch(epoch)
            batches.append(list(itertools.islice(loader, steps)))
            states.append(json.loads(json.dumps(loader.state_dict())))
    return batches, states
