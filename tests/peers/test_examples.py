"""The programs of tools/examples, on the fixtures and on real files."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from graphrecord.convert.protein import read_graphs

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Run an example in-process, because importing PyG takes longer than the training."""

    def run_module(name, *arguments):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_module(f"tools.examples.{name}", run_name="__main__")
        return capsys.readouterr().out, variables

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # Multithreading is very slow when other tests share the cores.
    yield run_module
    torch.set_num_threads(thread_count)


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_inverse_folding_resumes_exactly(run_example, tmp_path):
    def train(directory, steps):
        return run_example("inverse_folding", "--folder", tmp_path / directory, "--steps", steps)

    _, uninterrupted = train("uninterrupted", 9)
    train("stopped", 4)
    output, resumed = train("stopped", 9)
    assert "resuming from step 4" in output
    torch.testing.assert_close(resumed["model"].state_dict(), uninterrupted["model"].state_dict())


def test_inverse_folding_does_not_reuse_old_data(run_example, tmp_path):
    run_example("inverse_folding", "--folder", tmp_path, "--steps", 1)
    paths = sorted((ROOT / "fixtures" / "structures").glob("h*"))
    arguments = "inverse_folding", *paths, "--folder", tmp_path, "--steps", 2
    with pytest.raises(SystemExit, match=r"checkpoint.pt is for other data"):
        run_example(*arguments)
    (tmp_path / "checkpoint.pt").unlink()
    assert len(run_example(*arguments)[1]["clusters"]) == len(paths)


@pytest.mark.parametrize("is_real", [False, True])
def test_denoising_trains_and_writes_a_sample(run_example, shared_data, tmp_path, is_real):
    target, inputs = ROOT / "fixtures" / "structures" / "two_chains.cif", []
    if is_real:
        target = shared_data / "structures" / "biotite_1k6p.cif"
        inputs = sorted((shared_data / "structures").glob("biotite_[135][adkou]*.cif"))
    options = "--target", target, "--output-directory", tmp_path, "--steps", 80
    output, variables = run_example("denoising", *inputs, *options)
    assert parse_losses(output)[-1] < 0.95 * parse_losses(output)[0]
    for index, expected in enumerate(read_graphs(target, per_chain=True, all_atoms=True)):
        (actual,) = read_graphs(tmp_path / f"{expected['id']}_sample.cif", all_atoms=True)
        sample = variables["sample"][index][variables["batch"]["atom37_mask"][index]]
        torch.testing.assert_close(torch.tensor(actual["atom_pos"]), sample, atol=6e-4, rtol=0)
        assert actual["sequence"] == expected["sequence"]
        assert sorted(actual["atom_type"]) == sorted(expected["atom_type"])


def test_inverse_folding_recovery_on_real_chains_is_plausible(run_example, shared_data, tmp_path):
    chains = shared_data / "training" / "ts50.json"
    names = [graph["id"] for graph in read_graphs(chains, per_chain=True, lean=True)]
    clusters = tmp_path / "clusters.csv"
    clusters.write_text("\n".join(["id,cluster", *(f"{name},{name[:2]}" for name in names)]))
    options = "--clusters", clusters, "--folder", tmp_path, "--steps", 70
    output, variables = run_example("inverse_folding", chains, *options)
    assert 10 < float(re.search(r"(\S+)%", output)[1]) < 45
    train, held_out = (set(variables["clusters"][variables[k]]) for k in ("train", "held_out"))
    assert train.isdisjoint(held_out)


def test_binding_affinity_training_halves_loss(run_example, shared_data):
    output, _ = run_example("binding_affinity", "--epochs", 20)
    assert parse_losses(output)[-1] < parse_losses(output)[0] / 2
    index = shared_data / "training" / "pdbbind" / "INDEX_general_PL_data.2013"
    output, variables = run_example("binding_affinity", index, "--epochs", 20)
    assert parse_losses(output)[-1] < parse_losses(output)[0] / 2
    assert [graph.num_nodes for graph in variables["reader"]] == [114 + 60, 132 + 46, 158 + 84]


def test_variant_fitness_learns_from_mutated_graphs(run_example, shared_data):
    output, _ = run_example("variant_fitness")
    assert float(output.split()[-1]) > 0.5
    structure = shared_data / "structures" / "posfai_3gb1.pdb"
    table = shared_data / "graphs" / "labels" / "3gb1_fitness570.csv"
    sites = "--sites", "V39", "D40", "G41", "V54"
    output, variables = run_example("variant_fitness", structure, table, *sites, "--epochs", 10)
    assert float(output.split()[-1]) > 0.2
    batches = [*variables["training"], *variables["testing"]]
    assert batches[0]["adj"].shape == (32, 56, 56)
    types = torch.cat([batch["x"][:, [38, 39, 40, 53], :21].argmax(2) for batch in batches])
    variants = ["".join("ACDEFGHIKLMNPQRSTVWY"[code] for code in row) for row in types.tolist()]
    fitness = dict(
        zip(variants, torch.cat([batch["y"] for batch in batches]).tolist(), strict=True)
    )
    assert len(variants) == 570
    assert fitness == pytest.approx({r["Variants"]: float(r["Fitness"]) for r in variables["rows"]})
