"""Fingerprints and vocabularies, with words that end where their buffer does."""

import numpy as np

from tests.fuzz.tools import agree, mutate, records


def generate(rng):
    sizes = (rng.randrange(rng.choice((2, 5, 18, 70, 400))) for _ in range(rng.choice((0, 1, 2, 9, 40))))
    known = list(dict.fromkeys(rng.randbytes(size) for size in sizes))
    words = rng.choices(known or [b""], k=rng.randrange(12))
    words = [mutate(rng, word) if rng.random() < 0.3 else word for word in words]
    return known, words, rng.choice((1, 2, 1000, 2**32, 2**63 - 1)), rng.choice((0, -1, -(2**63)))


def check(native, known, words, buckets, unknown):
    def run(core):
        vocabulary, results = core.Vocabulary(known), []
        for some in (words, *([word] for word in words)):
            joined, (hashed, found) = records(some), np.zeros((2, len(some)), np.int64)
            core.hash_buckets(joined.data, joined.spans, buckets, hashed)
            results.append(
                (vocabulary.find(joined.data, joined.spans, unknown, found), found.tolist(), hashed.tolist())
            )
        return results

    return agree(native, run)[0][0] < 0
