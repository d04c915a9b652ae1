"""`tfr.DataLoader(device=...)`: moving batches to a device, one batch ahead where the device has streams."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from torch_tfrecord.tensors.sample import is_dict

_TEXT_PROBE = 32  # a list that starts with so many strings is taken to hold nothing else


def usable_device(given: str | torch.device | int) -> torch.device:
    """Return the device, or raise if this process has none such. An accelerator is not initialised."""
    if isinstance(given, bool) or not isinstance(given, str | torch.device | int):
        raise TypeError(f'device must be a torch.device, its name or its number, such as "cuda:0", not {given!r}.')
    try:
        device = torch.device(given)
        if not (module := stream_module(device)):
            torch.empty(0, device=device)
        elif (device.index or 0) >= (count := module.device_count()):
            raise RuntimeError(f"torch finds {count} {device.type} devices")
    except (RuntimeError, AssertionError, ImportError) as error:  # each back end refuses in its own way
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"device={given!r} cannot be used: {cause}. Pass another, or leave it out.") from None
    return device


def stream_module(device: torch.device) -> Any:
    """Return the device's module, such as `torch.cuda`, if it has streams. Otherwise None."""
    try:
        module = torch.get_device_module(device)
    except RuntimeError:
        return None
    return module if device.type != "cpu" and hasattr(module, "Stream") else None


def mover(device: torch.device) -> Callable[[Iterator[Any]], Iterator[Any]]:
    """Return a function that takes batches and gives them on the device. With no index, that is the current one."""
    if not (module := stream_module(device)):
        return lambda batches: (_mapped(lambda value: value.to(device), batch) for batch in batches)
    index = module.current_device() if device.index is None else device.index
    return _StreamCopier(module, torch.device(device.type, index)).one_ahead


@functools.cache  # memory is cached by stream, so a new stream could not use that of earlier epochs
def _copy_stream(module: Any, device: torch.device) -> Any:
    return module.Stream(device)


class _StreamCopier:
    """Copies batches on a stream of its own, so that a copy runs while the device works on the batch before."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device, self._stream = module, device, _copy_stream(module, device)

    def one_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield each batch once the next one's copy has begun. An error comes after the batch before it."""
        started: deque[tuple[Any, Any]] = deque()
        copies = map(self._start, batches)
        while True:
            try:
                started.append(next(copies))
            except Exception as error:
                if started:
                    yield self._finish(*started.popleft())
                if isinstance(error, StopIteration):
                    return
                raise
            if len(started) > 1:
                yield self._finish(*started.popleft())

    def _start(self, batch: Any) -> tuple[Any, Any]:
        """Begin to copy the batch's plain tensors. Return the new batch, and the event at which they are there."""

        def start_copy(value: Any) -> Any:
            if _is_plain_tensor(value) and value.is_cpu:  # pinning does nothing to a tensor that is pinned already
                return value.pin_memory().to(self._device, non_blocking=True)
            return value

        with self._module.stream(self._stream):
            return _mapped(start_copy, batch), self._stream.record_event()

    def _finish(self, batch: Any, copied: Any) -> Any:
        """Make the batch safe to use in the caller's stream.

        Other objects move only now, in that stream, because the tensors inside them cannot be recorded for it.
        """
        stream = self._module.current_stream(self._device)
        stream.wait_event(copied)

        def hand_over(value: Any) -> Any:
            value = value.to(self._device)
            if _is_plain_tensor(value):
                value.record_stream(stream)  # or a later copy could take its memory while that stream still reads it
            return value

        return _mapped(hand_over, batch)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of a batch, with `function` applied to each tensor and each other object that has `.to()`."""
    if callable(getattr(value, "to", None)) and not is_dict(value):
        return function(value)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)  # keeps its class and attributes, such as a sample's pads
        for key, item in value.items():
            result[key] = _mapped(function, item)
        return result
    if not isinstance(value, list | tuple) or set(map(type, value[:_TEXT_PROBE])) <= {str, bytes}:
        return value
    items = [_mapped(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
