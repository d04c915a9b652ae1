"""python -m tests.fuzz.seeded TARGET=COUNT ...: the first inputs of some targets, on the installed C core."""

import random
import sys

from tests.fuzz.targets import TARGETS
from torch_tfrecord.native import _core


def main(*arguments):
    for argument in arguments:
        name, count = argument.split("=")
        target, rng = TARGETS[name], random.Random(1)
        for _ in range(int(count)):
            target.check(_core, *target.generate(rng))
    print(_core.cpu_path())


if __name__ == "__main__":
    main(*sys.argv[1:])
