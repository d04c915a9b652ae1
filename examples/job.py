"""What the larger examples share: flags, ranks, and a training loop that saves and resumes."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import torch_tfrecord as tfr

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def parser(description, epochs):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--epochs", type=int, default=epochs)
    flags.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save here, and go on from what is here")
    flags.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    flags.add_argument("--stop-after", type=int, metavar="STEPS", help="save and stop, to try resuming")
    return flags


def run(main, flags):
    """Calls `main(arguments, scratch)` on this rank. `scratch` is a temporary folder for synthetic data."""
    arguments = flags.parse_args()
    if arguments.stop_after and not arguments.checkpoints:
        flags.error("--stop-after needs --checkpoints")
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    torch.manual_seed(0)
    if arguments.data is None:
        say("No --data, so this data is synthetic. --help says what real data must hold.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            main(arguments, Path(scratch))
    except Stopped as stopped:
        say(stopped)
    except tfr.DataError as error:
        raise SystemExit(f"error: {error}") from None
    if dist.is_initialized():
        dist.barrier()  # without it, gloo can abort the process at exit
        dist.destroy_process_group()


class Stopped(Exception):
    """Raised when --stop-after has ended the training."""


def train(name, model, loss_of, loader, arguments, learning_rate=0.003):
    """Minimises `loss_of(model, batch)`. With --checkpoints it goes on from `<name>.pt`, on any number of ranks.

    If the loader has a `global_batch_size`, gradients are accumulated until the ranks have had a global batch.
    """
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), learning_rate)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path = arguments.checkpoints and arguments.checkpoints / f"{name}.pt"
    first_epoch, first_step = load(path, parts) if path and path.exists() else (0, 0)
    shared = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    step = first_step
    per_step = loader.global_batch_size // (loader.batch_size * WORLD_SIZE) if loader.global_batch_size else 1
    for epoch in range(first_epoch, arguments.epochs):
        loader.set_epoch(epoch)
        losses = []
        for batch in loader:
            loss = loss_of(shared, on_device(batch)) / per_step
            loss.backward()
            losses.append(loss.detach())
            if len(losses) < per_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step, loss, losses = step + 1, sum(losses), []
            if step == 1 or step % 10 == 0:
                say(f"{name}, step {step}: loss {total(loss).item() / WORLD_SIZE:.4f}")
            stopping = step - first_step == arguments.stop_after
            if path and (stopping or step % arguments.save_every == 0):
                save(path, parts, step)
            if stopping:
                raise Stopped(f"{name}, stopped at step {step}: {loader.stats()}")
        say(f"{name}, epoch {epoch + 1}/{arguments.epochs}: {loader.stats()}")
        if path:
            save(path, parts, step)


def save(path, parts, step):
    # Every rank makes this call. One rank's state would do for a plain dataset, but not for mixes and packed rows.
    state = {"loader": parts["loader"].state_dict(all_ranks=True), "step": step}
    if RANK == 0:
        state |= {"model": parts["model"].state_dict(), "optimizer": parts["optimizer"].state_dict()}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)  # so a kill while saving leaves the last checkpoint whole


def load(path, parts):
    """Returns the epoch to go on with, and the steps taken so far."""
    state = torch.load(path, map_location="cpu", weights_only=True)
    for key, part in parts.items():
        part.load_state_dict(state[key])
    say(f"{path.stem}, resumed at step {state['step']}")
    return state["loader"]["epoch"], state["step"]


def on_device(batch):
    return {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}


def total(tensor):
    """Returns the sum of `tensor` over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def say(text):
    if RANK == 0:
        print(text, flush=True)
