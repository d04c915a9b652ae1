"""Random chains over numbered records, and the same chains over plain lists."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

import torch_tfrecord as tfr
from tests.support import frame

SPECS = {"id": "int64", "tokens": tfr.VarLen("int64")}
ROW = 9


def tokens_of(number):
    """Return a record's 1 to 6 tokens. No two tokens in the data are the same, and `token // 100` is the record."""
    return [number * 100 + place + 1 for place in range(number * 7 % 6 + 1)]


def write_tokens(folder, sizes, first=0, name="part"):
    """Write shards of these sizes, with ids from `first` on, and return their pattern."""
    for shard, size in enumerate(sizes):
        payloads = []
        for number in range(first, first + size):
            message = tfr.proto.Example()
            message.features.feature["id"].int64_list.value.append(number)
            message.features.feature["tokens"].int64_list.value.extend(tokens_of(number))
            payloads.append(message.SerializeToString(deterministic=True))
        (folder / f"{name}-{shard}").write_bytes(b"".join(map(frame, payloads)))
        first += size
    return str(folder / f"{name}-*")


def reversed_tokens(sample):
    return sample | {"tokens": sample["tokens"].flip(0)}


def with_noise(sample, rng):
    return sample | {"noise": torch.tensor(rng.integers(2**40))}


def is_wanted(sample):
    return int(sample["id"]) % 4 != 1


def in_pairs(sample):
    if int(sample["id"]) % 5 != 3:
        yield from (sample | {"tokens": pair} for pair in sample["tokens"].split(2))


class Step(NamedTuple):
    """One stage, which `on` adds to a chain and `on_list` applies to a plain list."""

    name: str
    size: int = 0

    def on(self, chain):
        return {
            "map": lambda: chain.map(reversed_tokens),
            "noise": lambda: chain.map(with_noise, rng=True),
            "filter": lambda: chain.filter(is_wanted),
            "filter by key": lambda: chain.filter(is_wanted, keys=["id"]),
            "batched filter": lambda: chain.filter(lambda batch: batch["id"] % 4 != 1, batched=True),
            "flat_map": lambda: chain.flat_map(in_pairs),
            "shuffle": lambda: chain.shuffle(self.size),
            "pack": lambda: chain.pack(ROW, ["tokens"]),
            "best fit": lambda: chain.pack(ROW, ["tokens"], split=False),
            "few segments": lambda: chain.pack(
                ROW, ["tokens"], split=self.size % 2 == 0, max_segments=self.size // 4 + 1
            ),
            "batch": lambda: chain.batch(self.size),
            "bucket": lambda: chain.bucket("tokens", max_tokens=12, window=self.size),
        }[self.name]()

    def on_list(self, samples):
        """Apply the step to pairs of an id and tokens. Steps that only arrange samples leave the list as it is."""
        if self.name == "map":
            return [(number, tokens[::-1]) for number, tokens in samples]
        if "filter" in self.name:
            return [sample for sample in samples if sample[0] % 4 != 1]
        if self.name == "flat_map":
            kept = [sample for sample in samples if sample[0] % 5 != 3]
            return [(number, tokens[at : at + 2]) for number, tokens in kept for at in range(0, len(tokens), 2)]
        return samples


def _some(*names):
    return st.builds(Step, st.sampled_from(names), st.integers(1, 12))


@st.composite
def random_steps(draw):
    """Steps over samples, then perhaps packing, batching, and a shuffle of either."""
    steps = draw(
        st.lists(_some("map", "noise", "filter", "filter by key", "batched filter", "flat_map", "shuffle"), max_size=3)
    )
    for names in ("pack", "best fit", "few segments"), ("shuffle",), ("batch", "bucket"), ("shuffle",):
        steps += [draw(_some(*names))] if draw(st.integers(0, 2)) == 0 else []
    return steps


def build(chain, steps):
    for step in steps:
        chain = step.on(chain)
    return chain


def is_even(steps):
    """Whether a chain of these steps has a length."""
    return all(step.name in ("map", "noise", "shuffle", "batch") for step in steps)


def model(numbers, steps):
    """Return the tokens of each sample that the steps should make of these records."""
    samples = [(number, tokens_of(number)) for number in numbers]
    for step in steps:
        samples = step.on_list(samples)
    return [tokens for _, tokens in samples]


def plain(items):
    return [{key: value.tolist() for key, value in item.items()} for item in items]


def all_tokens(items):
    return [token for item in items for token in torch.tensor(item["tokens"]).flatten().tolist() if token]
