"""Who is measured. Each module here drives one library, through these functions:

- `choices(workload)`: the settings worth trying, likeliest value first; `None` if it cannot read this.
- `batches(workload, settings, endless)`: a generator that builds the pipeline and yields one epoch, or many.
- `size(batch)`: the number of examples.
- `arrays(batch)`: the batch as NumPy arrays, for the digest. This is never timed, so a peer pays nothing for
  turning its own tensors into PyTorch's.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Settings: TypeAlias = dict[str, Any]
CORES = len(os.sched_getaffinity(0))
OURS = f"{__name__}.ours"
RELEASE = f"{__name__}.release"
TFX = f"{__name__}.tfx"


@dataclass(frozen=True)
class Contender:
    """A library to measure. `settings` are fixed, and its other settings are tuned.

    `slow_on` lists the workloads on which a peer has under a third of tf.data's rate. There it runs only
    with --slow-peers. A peer is left out if its `package` is not installed.
    """

    name: str
    title: str
    module: str
    settings: Settings = field(default_factory=dict)
    decodes: bool = True
    slow_on: tuple[str, ...] = ()
    package: str = ""

    @property
    def is_peer(self) -> bool:
        return self.decodes and self.module not in (OURS, RELEASE)


CONTENDERS = {
    contender.name: contender
    for contender in [
        Contender("default", "torch_tfrecord, batch mode", OURS),
        Contender("drop-in", "torch_tfrecord, DataLoader batches", OURS, {"batched_by": "DataLoader"}),
        Contender("no-threads", "torch_tfrecord, batch mode, no threads", OURS, {"threads": 0}),
        Contender(
            "loader", "torch_tfrecord, tfr.DataLoader, 2 workers", OURS, {"workers": 2, "batched_by": "tfr.DataLoader"}
        ),
        Contender("workers", "torch_tfrecord, batch mode, 2 workers", OURS, {"workers": 2}),
        Contender("release", "Release 1.1.0, batch mode, threads", RELEASE),
        Contender("tf.data", "tf.data", f"{__name__}.tf_data"),
        Contender(
            "dali", "DALI on the CPU", f"{__name__}.dali", slow_on=("table", "ragged"), package="nvidia-dali-cuda120"
        ),
        Contender("tfx-bsl", "tfx-bsl", TFX, package="tfx-bsl"),
        Contender(
            "tfrecord",
            "tfrecord",
            f"{__name__}.tfrecord_package",
            slow_on=("raw", "gzip", "table", "tokens", "ragged"),
            package="tfrecord",
        ),
        Contender("limit", "Limit: read and checksum only", f"{__name__}.limit", decodes=False),
    ]
}
