"""Declares the C core, which setup.cfg cannot."""

import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("torch_tfrecord/native/src")

setup(
    ext_modules=[
        Extension(
            "torch_tfrecord.native._core",
            sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
            # With no compiler the install succeeds, and the package warns that it runs on its slow twin.
            optional=True,
        )
    ]
)
