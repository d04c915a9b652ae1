"""The public datasets and the loader: everything that knows about workers, ranks and saved states.

datasets.py, options.py    the dataset classes, and the options that they all take
chain.py, mixing.py        `Chain`, whose methods add stages, and `mix`
looking.py                 one pass over all of a chain, for `take`, `to_pandas`, `statistics` and `vocabulary`
other_libraries.py         what to write in place of the methods of tf.data and others
placement.py               finding out which rank and worker this process is
shared_epoch.py            the epoch's number, in memory that a dataset shares with its workers
reader.py                  running a chain in one worker of one rank
loader.py, device.py       `tfr.DataLoader`, and how it moves batches to a device
iterations.py              what its two ways to begin an iteration share
rank_iterations.py         the way without `global_batch_size`
stream_*.py                the way with it: beginning, sending and joining the streams' items, and their state
messages.py, receiver.py   how its batches leave their readers, and how they reach the training loop
agreement.py               how ranks end an epoch together, and gather their states
state.py, old_states.py    states as plain data, and reading those of earlier releases
resuming.py                where a rank starts after a state is loaded, on any layout
"""

# `np.unique` imports this when it is first called, and a thread must never be the first to import a module.
import numpy.ma  # noqa: F401
