"""The public datasets and the loader: everything that knows about workers, ranks and saved states.

`datasets.py` and `chain.py` describe what to read. `reader.py` runs that description in one worker of one rank.
`loader.py` is `tfr.DataLoader`, whose batches reach the training loop through `messages.py`.
"""

# `np.unique` imports this when it is first called, and a thread must never be the first to import a module.
import numpy.ma  # noqa: F401
