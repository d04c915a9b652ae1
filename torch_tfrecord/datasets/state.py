"""One reader's checkpoint: where its stages stand, and enough about its setting to refuse the wrong one."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.stages import release_1
from torch_tfrecord.stages.chunk import State
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH

VERSION = 3
OWN_STATE_NEEDED = (
    'With filter, flat_map, pack, bucket, a mix that draws by rank, shuffle() on records that cycle, on_error="skip", '
    'remainder="keep" or in_order=False, ranks stand at different places'
)


class Checkpoint(NamedTuple):
    seat: Seat
    epoch: Epoch
    batch_size: int | None = None  # None before the first item
    stages: State = None


def dump_state(checkpoint: Checkpoint, pipeline: Pipeline, setting: dict[str, Any]) -> dict[str, Any]:
    """All is in one string under the rank's own key, since torch.distributed.checkpoint takes apart whatever it
    can, and keeps one rank's value for each key."""
    stored = checkpoint._asdict() | {"setting": setting, "in_step": pipeline.in_step}
    return {"version": VERSION, f"rank {checkpoint.seat.rank}": to_text(stored)}


def parse_state(state: Any, pipeline: Pipeline, seat: Seat) -> tuple[Checkpoint, Pipeline]:
    """Also returns the pipeline that goes on from there, which differs for the state of an earlier release."""
    if (version := version_of(state, "iterator")) == 1:
        stored = _from_version_1(state)
        for dataset, source in zip(
            stored["setting"].get("datasets", [stored["setting"]]), pipeline.sources, strict=False
        ):
            if dataset["data"] == source.signed_fingerprint():
                dataset["data"] = source.fingerprint
    else:
        others = (text for key, text in state.items() if str(key).startswith("rank "))
        stored = from_text(state.get(f"rank {seat.rank}") or next(others, None), "iterator")
    if version < VERSION:
        deal, lap = stored["epoch"]
        stored |= {"setting": release_1.marked(stored["setting"]), "epoch": (deal, lap, lap)}
    pipeline = release_1.for_setting(pipeline, stored["setting"])
    setting = pipeline.setting()
    if ("weights" in stored["setting"]) != ("weights" in setting):
        raise foreign("iterator")
    taken = Seat(*stored["seat"])
    require_same(stored["setting"] | _layout(taken), setting | _layout(seat))
    if taken.rank != seat.rank and not stored["in_step"]:
        cause = f"The state is rank {taken.rank}'s, and this is rank {seat.rank}."
        raise ValueError(f"{cause} {OWN_STATE_NEEDED}, so each rank must save and load its own.")
    return Checkpoint(taken, Epoch(*stored["epoch"]), stored["batch_size"], stored["stages"]), pipeline


def _layout(seat: Seat) -> dict[str, int]:
    return {"world_size": seat.world_size, "num_workers": seat.workers, "worker": seat.worker}


def to_text(stored: dict[str, Any]) -> str:
    return json.dumps(stored, separators=(",", ":"))


def from_text(text: Any, owner: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(text)
    except (TypeError, ValueError):
        raise foreign(owner) from None
    return stored


def foreign(owner: str) -> ValueError:
    return ValueError(f"This is not the state of this kind of {owner}. Pass what its state_dict() returned.")


def version_of(state: Any, owner: str) -> int:
    if not isinstance(state, Mapping) or not isinstance(version := state.get("version"), int):
        raise foreign(owner)
    if version > VERSION:
        raise ValueError(f"The state has version {version}, newer than {VERSION}. Upgrade torch_tfrecord.")
    return version


def differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name and both values of whatever differs between two settings, or between their datasets."""
    for name in dict.fromkeys([*now, *then]):
        old, new = then.get(name), now.get(name)
        if name != "datasets":
            yield from [(name, old, new)] if old != new else []
        elif len(old or ()) != len(new or ()):
            yield name, len(old or ()), len(new or ())
        else:
            for pair in zip(old or (), new or (), strict=True):
                yield from differences(*pair)


def require_same(then: dict[str, Any], now: dict[str, Any], may_differ: tuple[str, ...] = ()) -> None:
    changes = [change for change in differences(then, now) if change[0].partition(" ")[0] not in may_differ]
    names = {name for name, _, _ in changes}
    if "data" in names:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
        cause += " or it has gained or lost an index, or moved between a disk and an object store."
        raise ValueError(f"{cause} {AFRESH}")
    if changes:
        listed = ", ".join(f"{name}={old!r} (now {new!r})" for name, old, new in changes)
        resize = " To resume on another layout, use tfr.DataLoader." if names & {"world_size", "num_workers"} else ""
        raise ValueError(f"The state was taken with {listed}. {AFRESH}{resize}")


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 was flat, and knew only the chain that a dataset's options make, and mixes of those."""
    try:
        if "parts" not in state:
            return _dataset_from_version_1(state)
        parts = [_dataset_from_version_1(state["parts"][str(number)]) for number in range(len(state["parts"]))]
        setting = {name: state[name] for name in ("seed", "epoch_size", "weights")}
        mix = {"step": state["step"], "parts": [part["stages"] for part in parts]}
        return {
            "seat": parts[0]["seat"],
            "epoch": (state["deal"], state["lap"]),
            "batch_size": state["grain"],
            "stages": {"delivered": state["step"], "phase": 0, "upstream": mix},
            "setting": setting | {"by_rank": False, "datasets": [part["setting"] for part in parts], "stages": []},
            "in_step": all(part["in_step"] for part in parts),
        }
    except (KeyError, IndexError, TypeError):
        raise foreign("iterator") from None


def _dataset_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    rules = ("data", "seed", "min_after_dequeue", "shuffle_files", "num_epochs", "epoch_size", "remainder")
    setting: dict[str, Any] = {name: state[name] for name in rules} | {"stages": []}
    if state["filter"]:
        setting |= {"filter": True, "stages": ["filter", "with_epoch_size"] if state["epoch_size"] else ["filter"]}
    if state["batch_size"]:
        setting |= {name: state[name] for name in ("batch_size", "drop_last")}
        setting["stages"].append("batch")
    read = {name: state[name] for name in ("step", "lost")}
    read |= {"checked_step": state["witness_step"], "checksum": state["witness_crc"]}
    return {
        "seat": (state["rank"], state["world_size"], state["worker"], state["num_workers"]),
        "epoch": (state["deal"], state["lap"]),
        "batch_size": state["grain"],
        "stages": {"delivered": state["delivered"], "phase": state["phase"], "upstream": read},
        "setting": setting,
        "in_step": state["on_error"] == "raise" and not state["filter"] and state["remainder"] != "keep",
    }
