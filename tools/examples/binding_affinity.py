"""Predicts -logKd/Ki from the atoms of a ligand and its pocket, in PDBbind's directory layout."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn.functional import mse_loss
from torch_geometric.nn import global_mean_pool

from graphrecord import GraphDataset, Reader, convert_files, sampling
from graphrecord import transforms as T

from .network import Network, run_optimiser_step

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "index",
    nargs="?",
    type=Path,
    default=Path("fixtures/pdbbind/INDEX_synthetic_data.2020"),
    help="the INDEX file, in the directory that contains one subdirectory per complex",
)
parser.add_argument("--epochs", type=int, default=40)
arguments = parser.parse_args()
temporary_directory = tempfile.TemporaryDirectory()
dataset_path = Path(temporary_directory.name, "complexes.tfrecord")

convert_files(
    arguments.index.parent / "*" / "*_protein.pdb",
    dataset_path,
    id_pattern="(.*)_protein",
    ligand="{id}_ligand.sdf",
    pocket=6,
    nodes="atoms",
    labels=arguments.index,
    id_column="PDB code",
    target="-logKd/Ki",
)
# Split by id for brevity. To avoid leakage, split by protein cluster, as inverse_folding.py does.
reader = Reader(dataset_path)
train, held_out = sampling.split(reader.table()["id"], [0.7, 0.3], seed=0)

contacts = T.RadiusGraph(4.5)  # Keeps the covalent bonds.
options = {"batch_size": 16, "output": "pyg"}
training = GraphDataset(
    dataset_path, indices=train, transform=[T.RandomJitter(0.1), contacts], shuffle=True, **options
)
testing = GraphDataset(dataset_path, indices=held_out, transform=contacts, **options)

torch.manual_seed(0)
model = Network(input_size=reader[0]["x"].shape[1], output_size=1, max_edge_length=4.5)
optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
LIGAND = reader.schema["molecule_type"].vocabulary.index("ligand")


def predict_affinity(batch):
    is_ligand = batch.molecule_type == LIGAND
    return global_mean_pool(model(batch)[is_ligand], batch.batch[is_ligand]).view_as(batch.y)


for epoch in range(1, arguments.epochs + 1):
    losses = [
        run_optimiser_step(optimiser, mse_loss(predict_affinity(batch), batch.y))
        for batch in training
    ]
    if epoch == 1 or epoch % 10 == 0:
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

with torch.no_grad():
    errors = torch.cat([predict_affinity(batch) - batch.y for batch in testing])
print(f"RMSE of {len(errors):,} held-out complexes: {errors.square().mean().sqrt():.2f}")
