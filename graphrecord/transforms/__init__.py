"""Augmenting graphs and deriving their features while they are read. See docs/transforms.md."""

from graphrecord.transforms.all_atom import Atom14, Atom37, BackboneFrames, ChiAngles
from graphrecord.transforms.crops import RandomCrop
from graphrecord.transforms.edges import KNNGraph, RadiusGraph
from graphrecord.transforms.points import Center, Declare, RandomJitter, RandomRotate
from graphrecord.transforms.residues import Mutate, ResidueFeatures

__all__ = [
    "Atom14",
    "Atom37",
    "BackboneFrames",
    "Center",
    "ChiAngles",
    "Declare",
    "KNNGraph",
    "Mutate",
    "RadiusGraph",
    "RandomCrop",
    "RandomJitter",
    "RandomRotate",
    "ResidueFeatures",
]
