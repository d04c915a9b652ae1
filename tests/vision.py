"""Makes the virtual environment's torchvision importable beside a torch that its wheel was not built for.

Its transforms are plain Python. Without its C++ library, the import only wants two operators declared. That is done
inside the installed package, since Lightning and transformers import it too wherever they find it.
"""

import importlib.util
from pathlib import Path

DECLARATIONS = """
if not _has_ops():
    for _name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
"""

if __name__ == "__main__":
    extension = Path(importlib.util.find_spec("torchvision").origin).with_name("extension.py")
    source = extension.read_text()
    if DECLARATIONS not in source:
        extension.write_text(source + DECLARATIONS)
