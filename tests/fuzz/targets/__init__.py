"""A target's `generate(rng)` makes a tuple of literals. Its `check(native, *literals)` raises on a finding, and
returns whether the input was accepted as valid.
"""

from tests.fuzz.targets import (
    cells,
    conveyor,
    copies,
    encoding,
    examples,
    frames,
    indexes,
    jpegs,
    packing,
    rows,
    slots,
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
        slots,
        conveyor,
        copies,
        encoding,
        indexes,
        jpegs,
        packing,
        tfds,
        words,
    )
}
