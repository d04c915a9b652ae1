"""For the targets that read specs from JSON: damage that leaves it JSON, and a check of the specs."""

import json
from contextlib import suppress

from torch_tfrecord.formats.example import ExampleDecoder

_ODD = (
    None,
    True,
    -1,
    0,
    1,
    1.5,
    2**31,
    2**63,
    10**30,
    float("inf"),
    float("nan"),
    "",
    "7",
    "-1",
    "x",
    "\ud800",
    [],
    {},
)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def disturb(rng, document):
    """A copy in which a few values are dropped, replaced or moved."""
    holder = json.loads(json.dumps([document]))
    for _ in range(rng.choice((0, 1, 1, 2, 3))):
        places = list(_places(holder))
        (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
        if node is not holder and rng.random() < 0.2:
            del node[key]
        else:
            value = rng.choice((other[other_key], [node[key]], rng.choice(_ODD), rng.choice(_ODD)))
            node[key] = json.loads(json.dumps(value))
    return holder[0]


def check_specs(features):
    for name, spec in features.items():
        with suppress(UnicodeEncodeError):  # how a name that no record can hold is refused
            ExampleDecoder({name: spec}, strict=False)
