"""A program that meets a fault at each step of a write in turn: `faulty_writer.py FAULT WRITER FOLDER`.

FOLDER/before holds what is written over. Attempt n works on a copy, FOLDER/n, in a process of its own. The
last attempt is the first whose fault came too late. Prints how each attempt ended, one a line.
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys

import torch_tfrecord as tfr

NEW = [bytes([number]) * 100 for number in range(6)]


def write_series(folder):
    def samples():
        for payload in NEW:
            sys.audit("os.sample")
            yield payload

    tfr.write_shards(f"{folder}/data", samples(), records_per_shard=3)


def write_file(folder):
    with tfr.TFRecordWriter(f"{folder}/data") as writer:
        for payload in NEW:
            sys.audit("os.sample")
            writer.write(payload)


def arrange(fault, step):
    """Make the fault happen at this step. Returns the counter of steps, if they are counted."""
    if fault == "file size":  # the kernel itself cuts a write short, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (step * 50, step * 50))
        return None
    steps = itertools.count()

    def hook(event, arguments):
        if event.startswith(("os.", "open")) and next(steps) == step:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)
    return steps


def attempt(fault, write, folder, step):
    steps = arrange(fault, step)
    try:
        write(folder)
    except (OSError, KeyboardInterrupt):
        return 1
    return 2 if steps and next(steps) > step else 0


def main(fault, writer, root):
    write = {"series": write_series, "file": write_file}[writer]
    write(f"{root}/imports")
    for step in itertools.count():
        shutil.copytree(f"{root}/before", f"{root}/{step}")
        if not (child := os.fork()):
            os._exit(attempt(fault, write, f"{root}/{step}", step))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print({0: "whole", 1: "raised", 2: "survived", -signal.SIGKILL: "killed"}[code], flush=True)
        if not code:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
