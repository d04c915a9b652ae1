"""Check every checksum and index, and list each damaged place. Exits with 1 if there is one."""

from __future__ import annotations

import argparse

from torch_tfrecord.cli.inputs import add_allow_missing, add_files, add_formats, indexes_of, open_format, unmeant
from torch_tfrecord.cli.output import counted, say, say_json, size_text
from torch_tfrecord.errors import BadRow
from torch_tfrecord.formats.base import decode_records
from torch_tfrecord.index.building import check_shards
from torch_tfrecord.records import Records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_allow_missing(parser)
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, tolerant=True, whole=True)

    def undecodable(records: Records) -> list[BadRow]:
        return decode_records(records, format, True, False).bad

    indexes = indexes_of(format, arguments)
    intact, problems = check_shards(format, indexes, None if arguments.format == "tfrecord" else undecodable)
    problems = unmeant(format.shards, indexes, arguments) + problems
    shards, size = format.shards, sum(shard.size for shard in format.shards)
    used = sorted({shard.counted_by for shard in shards if shard.counted_by})
    if arguments.json:
        listed = [{"path": p.path, "record": p.record, "offset": p.offset, "message": str(p)} for p in problems]
        totals = {"shards": len(shards), "records": intact, "bytes": size, "indexes": used}
        say_json({"ok": not problems, **totals, "problems": listed})
    else:
        for problem in problems:
            say(str(problem))
        verdict = counted(len(problems), "problem") if problems else "OK"
        held = f"{counted(intact, 'intact record')} in {counted(len(shards), 'shard')} ({size_text(size)})"
        say(f"{verdict}: {held}" + (f", checked against {counted(len(used), 'index file')}" if used else ""))
    return 1 if problems else 0
