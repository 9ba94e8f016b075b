"""The documented recipe for Hugging Face's Trainer reads whole epochs and resumes exactly."""

import json
import shutil
import sys

from subprocesses import run_subprocess
from test_docs import CONVERT, ROOT, find_examples

from graphrecord import GraphDataset

RECORD_IDS = """def forward(self, **batch):
        with open("ids.jsonl", "a") as file:
            print(json.dumps(batch["id"]), file=file)
"""


def test_recipe_resumes_within_and_between_epochs(tmp_path):
    run_subprocess(CONVERT.replace("fixtures", str(ROOT / "fixtures")), tmp_path, shell=True)
    dataset = GraphDataset(tmp_path / "proteins.tfrecord", shuffle=True, max_nodes=64)
    epochs = [[batch["id"] for batch in dataset] for _ in range(3)]
    expected = [ids for epoch in epochs for ids in epoch]
    (recipe,) = (c for _, c in find_examples(ROOT / "docs/ranks.md") if "transformers" in c)
    (tmp_path / "train.py").write_text(
        recipe.replace("def forward(self, **batch):\n", RECORD_IDS).replace(
            "save_steps=3", "save_steps=1"
        )
    )
    for step in 0, len(epochs[0]) + 1, len(epochs[0]):
        for later_step in range(step + 1, len(expected) + 1) if step else ():
            shutil.rmtree(tmp_path / "run" / f"checkpoint-{later_step}")
        (tmp_path / "ids.jsonl").write_text("")
        run_subprocess([sys.executable, "train.py"], tmp_path)
        lines = (tmp_path / "ids.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == expected[step:]
