"""Every private name of torch that we use, and all that datasets and loaders learn from the call stack.

A DataLoader does not tell its dataset the batch size, and libraries that wrap a loader do not say so. The functions
here find out by looking at their callers' frames. Whatever they rely on may vanish in a later release of those
libraries. Then a shortcut is lost or, where a guarantee rests on it, there is an error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import MappingKey, register_pytree_node
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.dlpack import from_dlpack

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store as Store

_ACCELERATE = "accelerate.data_loader"
_LOADERS = "torch.utils.data", "torch_tfrecord.pytorch.messages", "torch_tfrecord.pytorch.stream_messages"


# Private names


# Makes a tensor of a DLPack capsule. The public function only passes it on to this, which takes a quarter longer.
from_capsule: Callable[[Any], torch.Tensor] = getattr(torch._C, "_from_dlpack", from_dlpack)


def is_spawning() -> bool:
    """Whether the object that is being pickled goes to a child process that is starting."""
    return get_spawning_popen() is not None


def group_store(prefix: str) -> Store:
    """Return the default process group's store, with `prefix` before each key. Not every torch has a public way."""
    from torch.distributed.distributed_c10d import PrefixStore, _get_default_store

    return PrefixStore(prefix, _get_default_store())


def register_mapping(kind: type, context: Callable[[Any], Any], rebuild: Callable[[Any, Any], Any]) -> None:
    """Let torch's pytree, and so torchvision's transforms, look inside a subclass of dict, as they do a dict.

    `context(mapping)` returns what must survive besides the items, and `rebuild(items, context)` makes a new mapping.
    """

    def flatten(mapping: Any) -> tuple[list[Any], Any]:
        return list(mapping.values()), (tuple(mapping), context(mapping))

    def flatten_with_keys(mapping: Any) -> tuple[list[Any], Any]:
        values, structure = flatten(mapping)
        return list(zip(map(MappingKey, mapping), values, strict=True)), structure

    def unflatten(values: Any, structure: Any) -> Any:
        keys, saved_context = structure
        return rebuild(zip(keys, values, strict=True), saved_context)

    register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def register_collation(functions: dict[type, Callable[[Any], Any]]) -> None:
    """Make `default_collate` pass a list of items of each of these types to that type's function."""
    for kind, function in functions.items():
        default_collate_fn_map[kind] = lambda samples, collate_fn_map=None, function=function: function(samples)


def pinned(items: list[Any]) -> list[Any]:
    """Pin each item as a DataLoader pins a batch. Pinning only saves time, so it is skipped if torch has moved it."""
    try:
        from torch.utils.data._utils.pin_memory import pin_memory
    except ImportError:
        return items
    return list(map(pin_memory, items))


# Which library is calling


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _called_by(module_prefix: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(module_prefix) for frame in _callers())


def called_by_accelerate() -> bool:
    """Whether Accelerate has wrapped the loader that is calling."""
    # Should that module move, any call through Accelerate counts: a needless refusal is better than lost records.
    return _called_by(_ACCELERATE if _ACCELERATE in sys.modules else "accelerate.")


def called_by_ray() -> bool:
    """Whether Ray's `prepare_data_loader` has wrapped the loader. That wrapper fetches one batch ahead."""
    return _called_by("ray.train.torch.train_loop_utils")


def called_by_lightning() -> bool:
    """Whether Lightning itself is saving or loading a loader's state, as it does without our `Resume` callback."""
    packages = "lightning.pytorch", "pytorch_lightning"
    return any(name in sys.modules and _called_by(f"{name}.utilities.combined_loader") for name in packages)


def in_worker_loop() -> bool:
    """Whether torch's loader is calling. In a worker, that is false in a thread that a wrapper has started."""
    return _called_by("torch.utils.data")


# What torch's loader is doing. It makes each batch in a fetcher's `fetch(self, possibly_batched_index)`, which gathers
# items in a list called `data` and then passes that to `self.collate_fn`. `tfr.DataLoader` has a `fetch` too.


def _is_fetch(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__", "").startswith(_LOADERS)


def _fetch_locals() -> dict[str, Any]:
    """Return the local variables of the nearest `fetch` among the callers, or {} if there is none."""
    return next((dict(frame.f_locals) for frame in _callers() if _is_fetch(frame)), {})


def _batch_size(fetch: dict[str, Any]) -> int | None:
    """Return the batch size of a `fetch`: 0 if its loader makes no batches, and None if that cannot be seen."""
    batching = getattr(fetch.get("self"), "auto_collation", None)
    if batching and "possibly_batched_index" in fetch:
        return len(fetch["possibly_batched_index"])
    return 0 if batching is False else None


def is_fetching() -> bool:
    return bool(_fetch_locals())


def making_one_item() -> bool:
    """Whether the call comes from inside a loader's `collate_fn`, or from a user's function in one of our chains."""
    fetch = _fetch_locals()
    if "data" in fetch:
        size = _batch_size(fetch)
        has_all_items = size == 0 or (size and len(fetch["data"]) == size) or getattr(fetch["self"], "ended", False)
        if has_all_items:
            return True
    return _called_by("torch_tfrecord.stages.functions")


def default_collation_size(iterator: Iterator[Any]) -> int:
    """Return the batch size of a DataLoader that is starting a batch from this very iterator, for `default_collate`.

    Nobody else can then see that many items. In any other case, such as under a wrapper or a `collate_fn`, returns 0.
    """
    fetch = _fetch_locals()
    fetcher = fetch.get("self")
    if type(fetcher).__name__ != "_IterableDatasetFetcher" or getattr(fetcher, "dataset_iter", None) is not iterator:
        return 0
    if getattr(fetcher, "collate_fn", None) is not default_collate or fetch.get("data") != []:
        return 0
    return _batch_size(fetch) or 0


def resumed_by_replay() -> bool:
    """Whether torchdata's loader is calling through a wrapper with no `state_dict`.

    It then resumes by reading the epoch again and discarding the batches that it has delivered.
    """
    fetcher = _fetch_locals().get("self")
    holders = [getattr(fetcher, name, None) for name in ("dataset", "dataset_iter")]
    return _called_by("torchdata.stateful_dataloader") and not any(hasattr(holder, "state_dict") for holder in holders)


def resumed_without_state() -> tuple[Any, int]:
    """If torchdata is loading a checkpoint with no state of its dataset: that dataset, and how many items it gave.

    Without workers, torchdata starts such an epoch again, in silence, if the dataset's iterator has a state by now.
    """
    for frame in _callers() if "torchdata" in sys.modules else ():
        if frame.f_code.co_name == "load_state_dict" and frame.f_globals.get("__name__", "").startswith("torchdata."):
            loader, state = frame.f_locals.get("self"), frame.f_locals.get("state_dict", {})
            if "_num_yielded" in state and not (state.get("fetcher_state") or {}).get("dataset_iter_state"):
                size = getattr(getattr(loader, "_index_sampler", None), "batch_size", 1)
                return getattr(loader, "_dataset", None), state["_num_yielded"] * size
    return None, 0


def loader_batch_size() -> int | None:
    """Return how many samples the calling DataLoader collates at once: 0 if it makes no batches, None if unknown.

    With it, workers can be given whole batches, which makes `len(loader)` exact. Otherwise each worker ends on a short
    batch, and Lightning, which stops at `len(loader)`, loses the last ones.
    """
    for frame in _callers():
        # With dispatch_batches=False, Accelerate takes a batch for every rank at once, and pads each worker's last.
        if frame.f_globals.get("__name__") == _ACCELERATE and "real_batch_size" in frame.f_locals:
            return int(frame.f_locals["real_batch_size"])
        if _is_fetch(frame):
            return _batch_size(dict(frame.f_locals))
    return None
