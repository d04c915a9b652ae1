"""The process that runs under the sanitizers. Each input is written down first, since a finding may abort it."""

import ast
import importlib.util
import random
import sys
import time
from collections import Counter
from pathlib import Path

from tests.fuzz.targets import TARGETS


def load(library):
    spec = importlib.util.spec_from_file_location("_core", library)
    return importlib.util.module_from_spec(spec)


def fuzz(native, latest, seed, seconds, names):
    print(f"CPU path: {native.cpu_path()}", flush=True)
    inputs, refused = Counter(), Counter()
    generators = {name: random.Random(f"{seed} {name}") for name in names}
    deadline = time.monotonic() + seconds
    try:
        with open(latest, "wb", buffering=0) as file:
            while time.monotonic() < deadline:
                for name in names:
                    case = TARGETS[name].generate(generators[name])
                    file.seek(0)
                    file.truncate(file.write(ascii((name, case)).encode()))
                    inputs[name] += 1
                    refused[name] += not TARGETS[name].check(native, *case)
    finally:
        for name in names:
            print(f"{name:<12}{inputs[name]:>12,} inputs, {refused[name] / max(inputs[name], 1):.0%} of them refused")
    print(f"{inputs.total():,} inputs, no findings")


def main(library, file, seed=None, seconds=None, *names):
    if seed is not None:
        fuzz(load(library), file, seed, float(seconds), names)
    else:
        name, case = ast.literal_eval(Path(file).read_text())
        TARGETS[name].check(load(library), *case)
        print("1 input, no findings")


if __name__ == "__main__":
    main(*sys.argv[1:])
