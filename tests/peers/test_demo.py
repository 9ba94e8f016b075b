"""The demo trains on the converter's output."""

import subprocess
import sys
from pathlib import Path

from graphrecord import convert_files

ROOT = Path(__file__).parents[2]


def test_demo_training_halves_loss(tmp_path):
    convert_files(ROOT / "fixtures" / "structures", tmp_path / "out.tfrecord")
    command = [sys.executable, ROOT / "tools" / "demo.py", tmp_path / "out.tfrecord"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert losses[-1] < losses[0] / 2
