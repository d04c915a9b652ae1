"""The chains whose orders and states release 1.1.0 has pinned in pins.jsonl.

To make that file again, check out the release, and run this module with that checkout first on the path.
"""

import gzip
import itertools
import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import torch_tfrecord as tfr
from tests.order.release_1_0.cases import digest
from tests.pytorch import cluster
from tests.stages import chains
from tests.support import encode, worker_iterator

PINS = Path(__file__).with_name("pins.jsonl")
DATA = ("plain", "gzip", "csv", "uncounted")
EPOCHS = (0, 2)
STEPS = 60  # of an endless stream
_SHARDS = (range(120), range(120, 147), range(147, 309))


def write(folder):
    for shard, numbers in enumerate(_SHARDS):
        (folder / f"csv-{shard}").write_bytes(encode("csv", numbers))
        stored = encode("tfrecord", numbers)
        for data in "plain", "uncounted":
            (folder / f"{data}-{shard}").write_bytes(stored)
        (folder / f"gzip-{shard}").write_bytes(gzip.compress(stored, 0, mtime=0))  # level 0 has one size in any zlib


def _with_tokens(sample):
    return {"id": sample["id"], "tokens": torch.tensor(chains.tokens_of(int(sample["id"])))}


def read(folder, data, **options):
    kind = tfr.CSVDataset if data == "csv" else tfr.TFRecordDataset
    usual = {"min_after_dequeue": 7, "seed": 11, "scan": data != "uncounted"}
    return kind(str(folder / f"{data}-*"), {"id": "int64"}, **usual | options).map(_with_tokens)


def _packed(dataset, split=True):
    return dataset.pack(9, ["tokens"], split=split)


def _bucketed(dataset):
    return dataset.bucket("tokens", batch_size=4, window=24, pad={"tokens": 0})


def _in_order(read, **options):
    return read(min_after_dequeue=0, **options)


# Each takes a function that opens the data, shuffled unless it is told otherwise.
CHAINS = {
    "pack": lambda read: _packed(read()),
    "best fit": lambda read: _packed(read(), split=False),
    "bucket": lambda read: _bucketed(read()),
    "flat_map": lambda read: read().flat_map(chains.in_pairs),
    "shuffle": lambda read: read().flat_map(chains.in_pairs).shuffle(11),
    "rng": lambda read: read().map(chains.with_noise, rng=True),
    "passes": lambda read: read(num_epochs=2).shuffle(11),
    "buffers alone": lambda read: read(shuffle_files=False).shuffle(11),
    "shuffle alone": lambda read: _in_order(read).shuffle(11),
    "short": lambda read: read().with_epoch_size(80),
    "short filter": lambda read: read().filter(chains.is_wanted).with_epoch_size(80),
    "short pack": lambda read: _packed(read()).with_epoch_size(40),
    "short flat_map in order": lambda read: _in_order(read).flat_map(chains.in_pairs).with_epoch_size(80),
    "short filter in order": lambda read: _in_order(read).filter(chains.is_wanted).with_epoch_size(80),
    "long": lambda read: read().with_epoch_size(700).shuffle(11),
    "long best fit": lambda read: _packed(read(), split=False).with_epoch_size(300),
    "endless": lambda read: read(num_epochs=None).map(chains.with_noise, rng=True),
    "endless bucket": lambda read: _bucketed(read(num_epochs=None)),
    "short mix": lambda read: tfr.mix([read(), read(seed=3)], [2, 1], epoch_size=90, by_rank=True),
    "mix in order": lambda read: tfr.mix([_in_order(read), _in_order(read)], [2, 1], epoch_size=700, by_rank=False),
    "mix of rows": lambda read: tfr.mix([_packed(read()), _packed(read().shuffle(11))], [1, 3]).with_epoch_size(300),
    "mix of buckets": lambda read: tfr.mix([_bucketed(read()), _bucketed(read())], [3, 1]).with_epoch_size(200),
}
# Each is a number of ranks, and of workers on each.
LAYOUTS = {"iter": (2, 2), "loader": (2, 2), "torchdata": (1, 2), "resized once": (3, 1), "resized twice": (3, 1)}
_RESIZES = {"resized once": [(2, 2)], "resized twice": [(2, 2), (4, 1)]}


class Case(NamedTuple):
    chain: str
    data: str
    driver: str

    @property
    def name(self):
        return "-".join(self)

    @property
    def batch_size(self):
        return None if "bucket" in self.chain else 3

    @property
    def steps(self):
        return STEPS if "endless" in self.chain else None

    def make(self, folder, rank, ranks):
        return CHAINS[self.chain](partial(read, folder, self.data, rank=rank, world_size=ranks, remainder="keep"))


def _is_pinned(case):
    """Uncounted records cannot be resized, and torchdata's workers take time to start."""
    if case.driver == "torchdata":
        return case.data == DATA[list(CHAINS).index(case.chain) % 3]
    return case.data != "uncounted" or case.driver not in _RESIZES


CASES = list(filter(_is_pinned, itertools.starmap(Case, itertools.product(CHAINS, DATA, LAYOUTS))))


def _by_iter(folder, case, epoch, state, steps):
    (ranks, workers), items, states = LAYOUTS[case.driver], [], []
    for reader, (rank, worker) in enumerate(itertools.product(range(ranks), range(workers))):
        chain = case.make(folder, rank, ranks)
        chain.set_epoch(epoch)
        iterator = worker_iterator(chain, worker, workers, state and state[reader])
        items.append(list(itertools.islice(iterator, steps)))
        states.append(iterator.state_dict())
    return items, states


def _by_torchdata(folder, case, epoch, state, steps):
    from torchdata.stateful_dataloader import StatefulDataLoader

    ranks, workers = LAYOUTS[case.driver]
    chain = case.make(folder, 0, ranks)
    chain.set_epoch(epoch)
    loader = StatefulDataLoader(chain, case.batch_size, num_workers=workers, collate_fn=case.batch_size and padded)
    if state:
        loader.load_state_dict(state)
    return [list(itertools.islice(loader, steps))], loader.state_dict()


def padded(samples):
    return tfr.collate(samples, pad={"tokens": 0})


def _by_loader(folder, case, epoch, state, steps, layout=None):
    def make(rank, ranks):
        chain = case.make(folder, rank, ranks)
        return chain.batch(case.batch_size, pad={"tokens": 0}) if case.batch_size else chain

    return cluster.run(make, *layout or LAYOUTS[case.driver], None, state, steps, epoch)


def run(folder, case, epoch, state=None, steps=None):
    """A digest of what all readers give after `state`, up to `steps`, and their state after that."""
    driver = {"iter": _by_iter, "torchdata": _by_torchdata}.get(case.driver, _by_loader)
    readers, state = driver(folder, case, epoch, state, steps or case.steps)
    return digest([[sorted(item.items()) for item in chains.plain(items)] for items in readers]), state


def _pin(folder, case):
    epoch, state = EPOCHS[-1], None
    for layout in _RESIZES.get(case.driver, ()):
        _, state = _by_loader(folder, case, epoch, state, 2, layout)
    _, state = run(folder, case, epoch, state, 1 if state else 1 + digest(case.name) % 5)
    state = json.loads(json.dumps(state))
    orders = [] if case.driver in _RESIZES else [run(folder, case, epoch)[0] for epoch in EPOCHS]
    pin = {"case": case.name, "orders": orders, "state": state, "rest": run(folder, case, epoch, state)[0]}
    if case.driver == "loader" and case.data != "uncounted":
        pin["resized rest"] = run(folder, case._replace(driver="resized once"), epoch, state)[0]
    return pin


if __name__ == "__main__":
    if tfr.__version__ != "1.1.0":
        sys.exit(f"The pins come from 1.1.0, and this is {tfr.__version__}.")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        pins = [_pin(Path(name), case) for case in CASES]
    PINS.write_text("".join(json.dumps(pin, separators=(",", ":")) + "\n" for pin in pins))
