"""The public datasets and the loader: everything that knows about workers, ranks and saved states.

datasets.py, options.py    the dataset classes, and the options that they all take
chain.py, mixing.py        `Chain`, whose methods add stages, and `mix`
looking.py                 one pass over all of a chain, for `take`, `to_pandas`, `statistics` and `vocabulary`
shared_epoch.py            the epoch's number, in memory that a dataset shares with its workers
reader.py                  finding out which rank and worker this process is, and running a chain there
loader.py, device.py       `tfr.DataLoader`, and how it moves batches to a device
iterations.py              how it begins an iteration, from a loaded state on any layout or from none
messages.py, receiver.py   how its batches leave their readers, and how they reach the training loop
stream_messages.py         how they are made and sent with `global_batch_size`
agreement.py               how ranks end an epoch together, and gather their states
state.py, old_states.py    states as plain data, and reading those of earlier releases
"""

# `np.unique` imports this when it is first called, and a thread must never be the first to import a module.
import numpy.ma  # noqa: F401
