"""Every private name of torch that we use, and all that datasets and loaders learn from the call stack.

Each may vanish in a later release. Then a shortcut is lost or, where it would be a guarantee, there is an error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import MappingKey, register_pytree_node
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store as Store

_ACCELERATE = "accelerate.data_loader"


def is_spawning() -> bool:
    """Whether what is being pickled goes to a child process that is starting."""
    return get_spawning_popen() is not None


def group_store(prefix: str) -> Store:
    """A corner of the default process group's store, to which torch has no public way in all its versions."""
    from torch.distributed.distributed_c10d import PrefixStore, _get_default_store

    return PrefixStore(prefix, _get_default_store())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _called_by(package: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(package) for frame in _callers())


def called_by_accelerate() -> bool:
    """Nothing but the call stack tells a dataset that Accelerate has wrapped its loader."""
    # Should that module move, any call through Accelerate counts: a needless refusal is better than lost records.
    return _called_by(_ACCELERATE if _ACCELERATE in sys.modules else "accelerate.")


def called_by_ray() -> bool:
    """Whether Ray's `prepare_data_loader` has wrapped the loader. It fetches a batch ahead."""
    return _called_by("ray.train.torch.train_loop_utils")


def called_by_lightning() -> bool:
    """Whether it is saving or loading a loader's state by itself, as it does without `Resume`."""
    packages = "lightning.pytorch", "pytorch_lightning"
    return any(name in sys.modules and _called_by(f"{name}.utilities.combined_loader") for name in packages)


def in_worker_loop() -> bool:
    """Whether this is the thread of a worker that draws from the dataset, and not one that a wrapper started."""
    return _called_by("torch.utils.data")


def _is_fetch(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__", "").startswith("torch.utils.data")


def _fetch() -> dict[str, Any]:
    """The local names of the DataLoader's function that is drawing a batch, if it is among the callers."""
    return next((dict(frame.f_locals) for frame in _callers() if _is_fetch(frame)), {})


def is_fetching() -> bool:
    return bool(_fetch())


def _batch_size(fetch: dict[str, Any]) -> int | None:
    """0 for a loader that makes no batches."""
    batching = getattr(fetch.get("self"), "auto_collation", None)
    if batching and "possibly_batched_index" in fetch:
        return len(fetch["possibly_batched_index"])
    return 0 if batching is False else None


def making_one_item() -> bool:
    """Whether the caller is a `collate_fn`, or a function in one of our chains."""
    fetch = _fetch()
    if "data" in fetch:
        size = _batch_size(fetch)
        if size == 0 or (size and len(fetch["data"]) == size) or getattr(fetch["self"], "ended", False):
            return True
    return _called_by("torch_tfrecord.stages.functions")


def collating(iterator: Iterator[Any]) -> int:
    """How many items a DataLoader is about to take from this very iterator, only to collate them. Else 0."""
    fetch = _fetch()
    fetcher = fetch.get("self")
    if type(fetcher).__name__ != "_IterableDatasetFetcher" or getattr(fetcher, "dataset_iter", None) is not iterator:
        return 0
    if getattr(fetcher, "collate_fn", None) is not default_collate or fetch.get("data") != []:
        return 0
    return _batch_size(fetch) or 0


def resumed_by_replay() -> bool:
    """Whether torchdata's loader is calling, through something that has no state for it to save."""
    fetcher = _fetch().get("self")
    holders = [getattr(fetcher, name, None) for name in ("dataset", "dataset_iter")]
    return _called_by("torchdata.stateful_dataloader") and not any(hasattr(one, "state_dict") for one in holders)


def loader_batch_size() -> int | None:
    """How many samples the DataLoader that is calling collates at once, or None if that cannot be seen.

    Workers that get whole batches make `len(loader)` exact. Otherwise each ends on a short batch, and
    Lightning, which stops at `len(loader)`, loses the last ones. Torch offers no way to ask.
    """
    for frame in _callers():
        # With dispatch_batches=False, Accelerate takes a batch for every rank at once, and pads each worker's last.
        if frame.f_globals.get("__name__") == _ACCELERATE and "real_batch_size" in frame.f_locals:
            return int(frame.f_locals["real_batch_size"])
        if _is_fetch(frame):
            return _batch_size(dict(frame.f_locals))
    return None


def register_mapping(kind: type, context: Callable[[Any], Any], rebuild: Callable[[Any, Any], Any]) -> None:
    """Let torch's pytree, and so torchvision's transforms, look inside a subclass of dict, as they do a dict."""

    def flatten(mapping: Any) -> tuple[list[Any], Any]:
        return list(mapping.values()), (tuple(mapping), context(mapping))

    def flatten_with_keys(mapping: Any) -> tuple[list[Any], Any]:
        values, spec = flatten(mapping)
        return list(zip(map(MappingKey, mapping), values, strict=True)), spec

    def unflatten(values: Any, spec: Any) -> Any:
        return rebuild(zip(spec[0], values, strict=True), spec[1])

    register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def register_collation(functions: dict[type, Callable[[Any], Any]]) -> None:
    """Have `default_collate` leave these types to these functions."""
    for kind, function in functions.items():
        default_collate_fn_map[kind] = lambda samples, collate_fn_map=None, function=function: function(samples)


def pinned(items: list[Any]) -> list[Any]:
    """As a DataLoader pins a batch. Pinning is a shortcut."""
    try:
        from torch.utils.data._utils.pin_memory import pin_memory
    except ImportError:
        return items
    return list(map(pin_memory, items))
