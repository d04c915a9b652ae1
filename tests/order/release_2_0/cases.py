"""The chains whose orders and states release 2.0.0 has pinned in pins.jsonl: those of 1.1.0, and its own.

To make that file again, check out the release, and run this module with that checkout first on the path.
"""

import itertools
import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch_tfrecord as tfr
from tests.order.release_1_0.cases import digest
from tests.order.release_1_1 import cases as earlier
from tests.pytorch import cluster
from tests.stages import chains

PINS = Path(__file__).with_name("pins.jsonl")
EPOCHS = (0, 2)
DRIVERS = ("apart", "together", "streams")  # ranks that end by themselves, ranks that wait, and global batches

CHAINS = earlier.CHAINS | {
    "records": lambda read: read(),
    "split": lambda read: read().split([0.7, 0.3])[0],
    "split by id": lambda read: read().split([0.7, 0.3], by="id", seed=1)[0],
    "filter of batches": lambda read: read().filter(lambda batch: batch["id"] % 3 > 0, keys=["id"], batched=True),
    "few segments": lambda read: read().pack(9, ["tokens"], split=False, max_segments=2),
    "even mix": lambda read: tfr.mix([read(), read(seed=3).filter(chains.is_wanted)]),
    "mix by rank": lambda read: tfr.mix([read(), read(seed=3)], [2, 1], epoch_size=400),
    "sum": lambda read: read() + read(seed=3),
}


class Case(earlier.Case):
    @property
    def batch_size(self):
        return None if "bucket" in self.chain else 2

    @property
    def steps(self):
        return 20 if "endless" in self.chain else None

    @property
    def can_resize(self):
        return self.driver == "streams" or self.data != "uncounted"

    def make(self, folder, rank, ranks):
        remainder = "keep" if self.driver == "apart" else "pad"
        read = partial(earlier.read, folder, self.data, rank=rank, world_size=ranks, remainder=remainder)
        chain = CHAINS[self.chain](read)
        if self.batch_size is None or self.driver == "streams":
            return chain
        return chain.batch(self.batch_size, pad={"tokens": 0})


def _is_pinned(case):
    """Plain records are pinned on all data, and each other chain on another kind of data under each driver."""
    if "bucket" in case.chain and case.driver == "streams":
        return False
    turn = list(CHAINS).index(case.chain) + DRIVERS.index(case.driver)
    return case.chain == "records" or case.data == earlier.DATA[turn % len(earlier.DATA)]


CASES = list(filter(_is_pinned, itertools.starmap(Case, itertools.product(CHAINS, earlier.DATA, DRIVERS))))


def run(folder, case, epoch, state=None, steps=None, layout=(2, 2)):
    """A digest of what all ranks give after `state`, up to `steps`, and their states after that."""
    steps = steps or case.steps
    make = partial(case.make, folder)
    if case.driver != "streams":
        driver = cluster.run if case.driver == "apart" else cluster.run_together
        ranks, states = driver(make, *layout, None, state, steps, epoch)
        return digest([[sorted(batch.items()) for batch in chains.plain(batches)] for batches in ranks]), states
    job = cluster.run_streams(
        make, *layout, case.batch_size, state, None, steps, epoch, global_batch_size=12, collate_fn=earlier.padded
    )
    return digest([[sorted(row.items()) for row in step] for step in job.steps]), job.states


def results(folder, case, state):
    """The orders of whole epochs, and of what follows `state` on its own layout and on another."""
    found = {f"epoch {epoch}": run(folder, case, epoch)[0] for epoch in EPOCHS}
    found["rest"] = run(folder, case, EPOCHS[-1], state)[0]
    if case.can_resize:
        found["resized rest"] = run(folder, case, EPOCHS[-1], state, layout=(3, 1))[0]
    return found


def _pin(folder, case):
    _, state = run(folder, case, EPOCHS[-1], steps=1 + digest(case.name) % 3)
    return {"case": case.name, "state": state, "results": results(folder, case, state)}


if __name__ == "__main__":
    if tfr.__version__ != "2.0.0":
        sys.exit(f"The pins come from 2.0.0, and this is {tfr.__version__}.")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        earlier.write(Path(name))
        pins = [_pin(Path(name), case) for case in CASES]
    PINS.write_text("".join(json.dumps(pin, separators=(",", ":")) + "\n" for pin in pins))
