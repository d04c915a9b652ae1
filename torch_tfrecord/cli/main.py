"""Parsing the command line, and turning failures into one line and an exit code."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from torch_tfrecord._version import __version__
from torch_tfrecord.cli import convert, head, index, inspect, reshard, verify
from torch_tfrecord.cli.output import PROGRAM, complain
from torch_tfrecord.errors import CorruptRecordError, DataError, printable
from torch_tfrecord.storage.damage import NO_TFRECORD

_COMMANDS = {"inspect": inspect, "head": head, "verify": verify, "index": index, "convert": convert, "reshard": reshard}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message.rstrip('.')}. See `{self.prog} --help`.")
        raise SystemExit(_MISUSED)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Look into, check, index and write TFRecord files.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python reports it again at exit
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("TORCH_TFRECORD_TRACEBACK"):
            raise
        complain("error", _describe(error) + _as_flags(str(error), arguments) + _other_formats(error, arguments))
        return _MISUSED if type(error) is ValueError else _FAILED


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and isinstance(error.filename, str):
        return f"{printable(error.filename)}: {error.strerror}."
    if isinstance(error, DataError | OSError) or type(error) is ValueError:
        return str(error)
    return f"{type(error).__name__}: {error}"  # from a remote store's own library, say


def _as_flags(message: str, arguments: argparse.Namespace) -> str:
    """The library's messages name its keyword arguments."""
    flags = {name: f"--{name.replace('_', '-')}" for name in vars(arguments)}
    flags |= {"features": "--dtype"} if getattr(arguments, "format", None) == "csv" else {}
    flags |= {"quote": "--quote or --no-quote"} if "quote" in flags else {}
    if "allow_missing" in flags and "pass a list of files" in message:
        return " (Here, name the files that exist and pass --allow-missing.)"
    named = dict.fromkeys(name for name in re.findall(r"(?<= )(\w+)=", message) if name in flags)
    return f" (Here, {', '.join(f'{name}= is {flags[name]}' for name in named)}.)" if named else ""


def _other_formats(error: Exception, arguments: argparse.Namespace) -> str:
    """A file that fails at its first byte may never have been meant as TFRecord."""
    at_once = isinstance(error, CorruptRecordError) and error.offset == 0
    at_once |= isinstance(error, DataError) and NO_TFRECORD in str(error)
    return " For other formats, pass --format." if at_once and getattr(arguments, "format", None) == "tfrecord" else ""
