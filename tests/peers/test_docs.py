"""Runs each page's examples in order: every Python block as its own script, and every command.

A Python block whose first line begins with `# torchrun` runs on two ranks.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest
from subprocesses import run_subprocess, run_torchrun

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
CONVERT = "graphrecord-convert fixtures/structures -o proteins.tfrecord"


def find_examples(page):
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            lines = code.replace("\\\n", " ").splitlines()
            yield from (("command", line) for line in lines if line.startswith("graphrecord-"))
        else:
            yield "script", code


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if any(find_examples(p))], ids=lambda p: p.name)
def test_examples_run_as_scripts(page, tmp_path):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    examples = list(find_examples(page))
    if not any(kind == "command" and "-o proteins.tfrecord" in code for kind, code in examples):
        examples.insert(0, ("command", CONVERT))
    for number, (kind, code) in enumerate(examples):
        script = tmp_path / f"example_{number}.py"
        if kind == "command":
            run_subprocess(code, tmp_path, shell=True)
            continue
        script.write_text(code)
        if code.startswith("# torchrun"):
            run_torchrun(2, script, tmp_path)
        else:
            run_subprocess([sys.executable, script], tmp_path)
