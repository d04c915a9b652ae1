import json
import warnings
from typing import NamedTuple

import pytest

from torch_tfrecord.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failure prints."""
        (line,) = self.err.splitlines()
        assert self.status and line.startswith("torch-tfrecord: error: ")
        return line


@pytest.fixture
def run(capsys):
    """Runs the command in this process."""

    def call(*arguments):
        capsys.readouterr()
        with warnings.catch_warnings():
            warnings.simplefilter("default")
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as stop:
                status = stop.code
        return Result(status, *capsys.readouterr())

    return call
