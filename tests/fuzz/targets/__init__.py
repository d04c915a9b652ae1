"""A target's `generate(rng)` makes a tuple of literals. Its `check(native, *literals)` raises on a finding, and
returns whether the input was accepted as valid.
"""

from tests.fuzz.targets import (
    batches,
    cells,
    copies,
    encoding,
    examples,
    frames,
    indexes,
    jpegs,
    lanes,
    native_reader,
    packing,
    pipeline,
    rows,
    tfds,
    words,
)

TARGETS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        frames,
        examples,
        rows,
        cells,
        pipeline,
        lanes,
        batches,
        native_reader,
        copies,
        encoding,
        indexes,
        jpegs,
        packing,
        tfds,
        words,
    )
}
