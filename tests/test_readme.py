import subprocess
import sys

import numpy as np

from tests.test_docs import script
from torch_tfrecord.cli.main import main


def test_the_first_example_reads_what_the_command_converts(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("data_batch_1.bin", "test_batch.bin"):
        np.zeros((512, 3073), np.uint8).tofile(tmp_path / "bin" / name)
    assert main(["convert", "cifar10", str(tmp_path / "bin"), str(tmp_path / "cifar")]) == 0
    result = subprocess.run([sys.executable, "-c", script("first")], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "torch.Size([128, 3, 32, 32]) torch.Size([128])\n" * 4, result.stderr
