"""A fresh process for every measurement, without paying for the imports every time.

Each library has a host: a process that only imports it, and then forks once for each call.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import subprocess
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks.contenders import CORES, TFX
from benchmarks.packages import TFX_ENVIRONMENT
from benchmarks.tiny import sized
from benchmarks.workloads import REPOSITORY

T = TypeVar("T")
SAMPLING_SECONDS = sized(0.01, 1.0)
SERVE = "from benchmarks.processes import Connection, _serve; _serve({!r}, {}, Connection({}))"


@dataclass(frozen=True)
class Memory:
    """Bytes of heap and shared memory, workers included. Library code and mapped files do not count."""

    after_imports: int
    peak: int

    @property
    def growth(self) -> int:
        return self.peak - self.after_imports


class Hosts(contextlib.ExitStack):
    """Starts each module's host on that many cores when it is first needed, and ends them all on leaving the `with`."""

    def __init__(self, cores: int = CORES) -> None:
        super().__init__()
        self._cores = cores
        self._connections: dict[str, Connection] = {}

    def call(self, module: str, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` in a new process that has imported `module`."""
        return self._request(module, function, arguments, watch=False)[0]

    def watch(self, module: str, function: Callable[..., T], *arguments: Any) -> tuple[T, Memory]:
        """Like `call`, while sampling memory. That takes CPU time, so `function` should time nothing."""
        return self._request(module, function, arguments, watch=True)

    def _request(
        self, module: str, function: Callable[..., T], arguments: tuple[Any, ...], watch: bool
    ) -> tuple[T, Memory]:
        if module not in self._connections:
            self._start(module)
        try:
            self._connections[module].send((function, arguments, watch))
            result, failure, memory = self._connections[module].recv()
        except (EOFError, ConnectionError):
            advice = "If a package is missing, run: pip install -r benchmarks/requirements.txt"
            raise RuntimeError(f"The process for {module} ended; its error is above. {advice}") from None
        if failure:
            raise RuntimeError(f"{function.__name__} failed in the process for {module}:\n{failure}")
        return result, memory

    def _start(self, module: str) -> None:
        ours, theirs = multiprocessing.Pipe()
        if module == TFX:  # multiprocessing would give it the packages of this environment
            command = [TFX_ENVIRONMENT / "bin/python", "-c", SERVE.format(module, self._cores, theirs.fileno())]
            variables = os.environ | {"PYTHONPATH": str(REPOSITORY)}
            self.enter_context(subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()]))
        else:
            host = multiprocessing.get_context("spawn").Process(target=_serve, args=(module, self._cores, theirs))
            host.start()
            self.callback(host.join)
        theirs.close()
        self._connections[module] = self.enter_context(ours)


def _serve(module: str, cores: int, requests: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # A spawned process would spawn its DataLoader workers too, unlike a user's script.
    multiprocessing.set_start_method("fork", force=True)
    importlib.import_module(module)
    # Otherwise a child's first collection copies every page of the imports, which would count as growth.
    gc.freeze()
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            requests.send(_fork(*requests.recv()))


def _fork(function: Callable[..., T], arguments: tuple[Any, ...], watch: bool) -> tuple[T | None, str, Memory]:
    after_imports = peak = _footprint()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=_answer, args=(sender, function, arguments))
    child.start()
    sender.close()
    while not receiver.poll(SAMPLING_SECONDS if watch else None):
        peak = max(peak, _footprint())
    try:
        result, failure = receiver.recv()
    except EOFError:
        child.join()
        result, failure = None, f"It died with exit code {child.exitcode}."
    child.join()
    return result, failure, Memory(after_imports, peak)


def _answer(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        sender.send((function(*arguments), ""))
    except Exception:
        sender.send((None, traceback.format_exc()))


def _footprint() -> int:
    """Return the bytes of this process and its descendants, as proportional set sizes: a shared page counts once."""
    this = psutil.Process()
    kilobytes = 0
    for process in [this, *this.children(recursive=True)]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return kilobytes * 1024
