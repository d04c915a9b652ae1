"""Starts Python programs as forks of a process that has already imported torch and a trainer.

Those imports take up to ten seconds, and would be most of a test's time if every rank made them. Each program is still
a process of its own, which imports our package itself and exits as any other does.

`python -m tests.trainers.launcher MODULE...` imports the modules, and then reads a request from each line of its input:
the `arguments` for Python, a `folder` to run in, an `output` file, and a list of `variables` with an entry for each
process. It answers with an exit code. As under torchrun, the first process that fails ends the others.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys


def _wait_for(children):
    """Returns the first exit code that is not 0, which is minus the signal for a process that was killed."""
    failure = 0
    while children:
        child, status = os.wait()
        children.remove(child)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in children:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(other, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # the workers that a killed rank has left
    return failure


def _serve():
    """Returns only in a child, with its request and its variables."""
    for line in sys.stdin:
        request, children = json.loads(line), []
        for variables in request["variables"]:
            if not (child := os.fork()):
                os.setpgid(0, 0)
                return request, variables
            children.append(child)
        print(_wait_for(children), flush=True)
    sys.exit()


def _run(request, variables):
    os.chdir(request["folder"])
    multiprocessing.process.ORIGINAL_DIR = request["folder"]  # where a spawned worker looks for the program
    os.environ.update(variables)
    output = os.open(request["output"], os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # Separate programs would not share their random numbers.
    sys.modules["torch"].manual_seed(random.getrandbits(63))
    sys.modules["numpy"].random.seed()
    first, *others = sys.argv = request["arguments"]
    if first == "-c":
        exec(others[0], {"__name__": "__main__"})
    else:
        sys.path.insert(0, os.path.dirname(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    _run(*_serve())
