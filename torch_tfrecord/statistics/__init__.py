"""Statistics of one feature's values, gathered column by column in bounded memory.

    accumulator.py    `Accumulator`, which inference, `inspect`, `statistics()` and `vocabulary()` all fill
    numbers.py        its part for ranges, means, deviations and the sample that quantiles come from
    counts.py         its part for the commonest whole numbers and words
    results.py        what `statistics()` returns, and how that prints

Every rank must get the same result to the last bit, though chunks end at other places on other machines. So values are
first gathered into blocks of a fixed size, and all arithmetic is done on those.
"""
