"""The command's entry point: it parses the arguments, runs a subcommand, and turns a failure into one line."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from torch_tfrecord._version import __version__
from torch_tfrecord.cli import convert_and_reshard, head, index_and_verify, inspect
from torch_tfrecord.cli.common import PROGRAM, complain
from torch_tfrecord.errors import CorruptRecordError, DataError, printable
from torch_tfrecord.storage.damage import NO_TFRECORD

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141  # exit codes


class _Subcommand(NamedTuple):
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]  # returns the exit code


def _subcommands() -> dict[str, _Subcommand]:
    return {
        "inspect": _Subcommand(
            "Describe the shards and their features, and print a `features = {...}` to paste.",
            inspect.add_arguments,
            inspect.run,
        ),
        "head": _Subcommand("Print the first samples.", head.add_arguments, head.run),
        "verify": _Subcommand(
            "Check every checksum and index, and list each damaged place. Exits with 1 if there is one.",
            index_and_verify.add_verify_arguments,
            index_and_verify.run_verify,
        ),
        "index": _Subcommand(
            "Count the records of TFRecord, CSV or text files, and write an index so that datasets need not.",
            index_and_verify.add_index_arguments,
            index_and_verify.run_index,
        ),
        "convert": _Subcommand(
            "Write CIFAR-10, MNIST, folders of images or CSV as sharded, indexed TFRecords.",
            convert_and_reshard.add_convert_arguments,
            convert_and_reshard.run_convert,
        ),
        "reshard": _Subcommand(
            "Copy the records of TFRecord files into other shards, shuffled if you like.",
            convert_and_reshard.add_reshard_arguments,
            convert_and_reshard.run_reshard,
        ),
    }


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or else with the process's arguments, and return its exit code."""
    subcommands = _subcommands()
    arguments = _parser(subcommands).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            status = subcommands[arguments.command].run(arguments)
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
        complain("error", _describe(error) + _flag_hint(str(error), arguments) + _format_hint(error, arguments))
        return _MISUSED if type(error) is ValueError else _FAILED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print one line, where argparse would print the whole usage."""
        complain("error", f"{message.rstrip('.')}. See `{self.prog} --help`.")
        raise SystemExit(_MISUSED)


def _parser(subcommands: dict[str, _Subcommand]) -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Look into, check, index and write TFRecord files.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, subcommand in subcommands.items():
        subcommand.add_arguments(subparsers.add_parser(name, help=subcommand.help, description=subcommand.help))
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and isinstance(error.filename, str):
        return f"{printable(error.filename)}: {error.strerror}."
    if isinstance(error, DataError | OSError) or type(error) is ValueError:
        return str(error)
    return f"{type(error).__name__}: {error}"  # from a remote store's own library, say


def _flag_hint(message: str, arguments: argparse.Namespace) -> str:
    """Say which flag stands for each keyword argument that a message names: "(Here, skip_rows= is --skip-rows.)"."""
    flags = {name: f"--{name.replace('_', '-')}" for name in vars(arguments)}
    flags |= {"features": "--dtype"} if getattr(arguments, "format", None) == "csv" else {}
    flags |= {"quote": "--quote or --no-quote"} if "quote" in flags else {}
    if "allow_missing" in flags and "pass a list of files" in message:
        return " (Here, name the files that exist and pass --allow-missing.)"
    named = dict.fromkeys(name for name in re.findall(r"(?<= )(\w+)=", message) if name in flags)
    return f" (Here, {', '.join(f'{name}= is {flags[name]}' for name in named)}.)" if named else ""


def _format_hint(error: Exception, arguments: argparse.Namespace) -> str:
    """Suggest --format for a file that fails at its first byte, since it may never have been a TFRecord file."""
    at_start = isinstance(error, CorruptRecordError) and error.offset == 0
    at_start |= isinstance(error, DataError) and NO_TFRECORD in str(error)
    hint = " For other formats, pass --format, or --record-bytes for records of one length."
    return hint if at_start and getattr(arguments, "format", None) == "tfrecord" else ""
