"""Elements, residue classes and charges, against Biotite's component dictionary and RDKit."""

import biotite.structure.info as ccd
import gemmi
import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import rdDepictor

from graphrecord import GraphRecordError, Reader, convert_files
from graphrecord.convert.protein import names, read_graphs, read_structures
from tools.make_fixtures import HELIX, build_peptide, format_pdb

PROTEIN = format_pdb(build_peptide("AGS", [HELIX] * 3)) + "TER\n"
ALL_PARTNERS = "ligands,ions,nucleic,water"
BOND_TYPES = {
    "single": Chem.BondType.SINGLE,
    "double": Chem.BondType.DOUBLE,
    "triple": Chem.BondType.TRIPLE,
    "aromatic": Chem.BondType.AROMATIC,
}


def format_component(name, record="HETATM", has_elements=True):
    """Return the PDB lines of a dictionary component's heavy atoms, and their atomic numbers."""
    atoms = ccd.residue(name)
    atoms = atoms[~np.isin(atoms.element, ["H", "D"])]
    lines = [
        f"{record:6}    1 {a.atom_name if len(a.element) == 2 else f' {a.atom_name:3}'[-4:]:4} "
        f"{name:>3} L   1    {''.join(f'{value + 40:8.3f}' for value in a.coord)}  1.00  0.00"
        f"{a.element if has_elements else '':>12}\n"
        for a in atoms
    ]
    return "".join(lines), [gemmi.Element(symbol).atomic_number for symbol in atoms.element]


@pytest.mark.filterwarnings("ignore:The coordinates are missing")
@pytest.mark.parametrize("record", ["ATOM", "HETATM"])
@pytest.mark.parametrize("has_elements", [True, False])
def test_elements_match_component_dictionary(write_input_file, record, has_elements):
    ions = "NH4 NH3 ND4 H2S OH NA CA CD HG ZN FE2 CU1 IOD YT3 RU U1 BR ARS"
    for name in f"{ions} CPT HEM CLA SF4 MBO FAD B12 WO4 VO4 ALF BEF SE4 CAC 0QE".split():
        text, expected = format_component(name, record, has_elements)
        (structure,) = read_structures(write_input_file(PROTEIN + text), keep="ligands,ions")
        assert structure.partner_atoms.element.tolist() == expected, name


@pytest.mark.filterwarnings("ignore:The coordinates are missing")
@pytest.mark.parametrize("record", ["ATOM", "HETATM"])
def test_ligands_that_share_a_name_with_water_or_a_residue_are_ligands(write_input_file, record):
    candidates = {*names.WATER_NAMES, *names.SIMULATION_NAMES, "ADE", "GUA", "THY", "DC5", "TER"}
    ligand_names = [
        name
        for name in sorted(candidates)
        if (ccd.link_type(name) or "").upper() in ("NON-POLYMER", "L-SACCHARIDE")
        and name not in ("HOH", "DOD")
        and "CA" not in ccd.residue(name).atom_name
    ]
    assert {"SOL", "OPC", "HSD", "GUA"} <= set(ligand_names)
    for name in ligand_names:
        text, expected = format_component(name, record)
        (structure,) = read_structures(write_input_file(PROTEIN + text), keep="ligands")
        assert structure.partner_atoms.element.tolist() == expected, name


def test_charmm_patch_names_give_the_graph_of_the_original_file(shared_data, write_input_file):
    """The names and columns are those of `pdb2pqr --ffout CHARMM`."""
    path = shared_data / "structures" / "biotite_1aki.pdb"
    patches = {("N", 1): " N  NTER", ("CA", 1): " CA NTER", ("C", 129): " C  CTER"}
    patches |= {("O", 129): "OT1 CTER", ("OXT", 129): "OT2 CTER"}
    lines = []
    for line in path.read_text().splitlines():
        if line.startswith("ATOM"):
            name, number = line[12:16].strip(), int(line[22:26])
            is_disulfide = line[17:20] == "CYS" and name in ("CB", "SG")
            label = f"1{name} DISU" if is_disulfide else patches.get((name, number), line[12:20])
            lines.append(f"{line[:12]}{label}{line[20:54]} -0.3000 1.8500\n")
    (expected,) = read_graphs(path, nodes="atoms")
    for file_name in "a.pqr", "a.pdb":
        (graph,) = read_graphs(
            write_input_file("".join(lines), file_name), nodes="atoms", keep="ligands"
        )
        for field in "sequence", "element", "atom_type", "pos", "edge_index":
            np.testing.assert_array_equal(graph[field], expected[field], field)


def build_molecule(smiles, has_hydrogens):
    molecule = Chem.MolFromSmiles(smiles)
    molecule = Chem.AddHs(molecule) if has_hydrogens else molecule
    rdDepictor.Compute2DCoords(molecule)
    conformer = molecule.GetConformer()
    conformer.SetPositions(conformer.GetPositions()[:, [0, 2, 1]] + [0, 12, 9])
    conformer.Set3D(True)
    return molecule


def find_delocalized_bonds(molecule):
    """Return the (center, terminal atom) pairs of oxoanions and amidinium ions."""
    patterns = "[C,P,S;$(*[O-])]~[OD1]", "[C;$(C(=[N+])N)]~N"
    return {
        match
        for pattern in patterns
        for match in molecule.GetSubstructMatches(Chem.MolFromSmarts(pattern))
    }


def format_mol2(molecule, has_gaff_types=False):
    """Write the SYBYL types that imply charges, and no charges, as PDBbind does."""
    delocalized = find_delocalized_bonds(molecule)
    lines = ["@<TRIPOS>MOLECULE", "", f"{molecule.GetNumAtoms()} {molecule.GetNumBonds()}"]
    lines += ["SMALL", "NO_CHARGES", "@<TRIPOS>ATOM"]
    types = [f"{atom.GetSymbol()}.3" for atom in molecule.GetAtoms()]
    for center, other in delocalized:
        types[center if types[other] == "N.3" else other] = (
            "C.cat" if types[other] == "N.3" else "O.co2"
        )
    for atom, (x, y, z) in zip(
        molecule.GetAtoms(), molecule.GetConformer().GetPositions(), strict=True
    ):
        index, symbol = atom.GetIdx(), atom.GetSymbol()
        atom_type = "N.4" if symbol == "N" and atom.GetTotalDegree() == 4 else types[index]
        if has_gaff_types:
            atom_type = {"C": "ca", "N": "na", "O": "os", "H": "ho"}.get(symbol, symbol.lower())
        lines.append(f"{index + 1} X{index} {x:.4f} {y:.4f} {z:.4f} {atom_type} 1 LIG 0.0")
    lines.append("@<TRIPOS>BOND")
    for bond in molecule.GetBonds():
        pair = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        is_aromatic = bond.GetIsAromatic() or {pair, pair[::-1]} & delocalized
        order = "ar" if is_aromatic else int(bond.GetBondTypeAsDouble())
        lines.append(f"{bond.GetIdx() + 1} {pair[0] + 1} {pair[1] + 1} {order}")
    return "\n".join(lines) + "\n"


def format_pdbbind_sdf(molecule):
    """Write each delocalized bond as double, with the group's charge on its center."""
    edited = Chem.RWMol(molecule)
    for pair in find_delocalized_bonds(molecule):
        center, other = map(edited.GetAtomWithIdx, pair)
        edited.GetBondBetweenAtoms(center.GetIdx(), other.GetIdx()).SetBondType(
            Chem.BondType.DOUBLE
        )
        center.SetFormalCharge(center.GetFormalCharge() + other.GetFormalCharge())
        other.SetFormalCharge(0)
    return Chem.MolToMolBlock(edited, kekulize=False)


def get_stored_inchi(graph):
    """The standard InChI is the same for all resonance forms and for mobile hydrogens."""
    molecule = Chem.RWMol()
    for element, charge in zip(
        graph["partner_element"].tolist(), graph["formal_charge"].tolist(), strict=True
    ):
        molecule.GetAtomWithIdx(molecule.AddAtom(Chem.Atom(element))).SetFormalCharge(charge)
    for (first, second), order in zip(
        graph["partner_bond"].T.tolist(), graph["bond_order"], strict=True
    ):
        if first < second:
            molecule.AddBond(
                first, second, BOND_TYPES[graph.schema["bond_order"].vocabulary[order]]
            )
    Chem.SanitizeMol(molecule)
    return Chem.MolToInchi(molecule, "-SNon")


@pytest.fixture
def convert_ligand(write_input_file, tmp_path):
    def convert(text, name, structure=PROTEIN, **options):
        write_input_file(text, name)
        path, output = write_input_file(structure), tmp_path / "out"
        summary = convert_files(path, output, ligand=name, workers=1, overwrite=True, **options)
        return Reader(output)[0], summary

    return convert


@pytest.mark.parametrize("has_hydrogens", [True, False])
@pytest.mark.parametrize(
    "smiles",
    ["CC(=O)Nc1ccc(O)cc1", "[NH3+]CC(=O)[O-]", "COP(=O)([O-])[O-]", "CS(=O)(=O)[O-]",
     "CNC(N)=[NH2+]", "NC(=[NH2+])c1ccccc1", "C[N+](C)(C)CCS", "C[n+]1ccccc1", "CS(N)(=O)=O",
     "O=[N+]([O-])c1ccccc1Cl", "C[B-](O)(O)OC", "C[N+]#[C-]", "C[P+](C)(C)C"],
)  # fmt: skip
def test_mol2_and_pdbbind_sdf_give_the_molecule_of_rdkit(convert_ligand, smiles, has_hydrogens):
    molecule = build_molecule(smiles, has_hydrogens)
    from_mol2, summary = convert_ligand(format_mol2(molecule), "a.mol2")
    from_sdf, _ = convert_ligand(format_pdbbind_sdf(molecule), "a.sdf")
    assert not summary.unsanitized_ligands
    assert get_stored_inchi(from_mol2) == Chem.MolToInchi(molecule, "-SNon")
    for field in "formal_charge", "bond_order", "is_aromatic", "partner_bond":
        np.testing.assert_array_equal(from_mol2[field], from_sdf[field], field)


@pytest.mark.parametrize(
    ("smiles", "has_hydrogens", "expected_charge"),
    [("c1ccccc1[O-]", True, -1), ("c1ccccc1[O-]", False, 0), ("Cc1nnn[n-]1", True, -1),
     ("c1cc2[nH]ccc2cc1-c1c[nH]cn1", False, 0), ("Cc1c[nH]c[nH+]1", True, 1),
     ("CS(=O)(=O)[N-]C", True, -1), ("CS(=O)(=O)[N-]C", False, 0),
     ("Cc1c[nH]c(=O)[nH]c1=O", False, 0)],
)  # fmt: skip
@pytest.mark.parametrize("has_gaff_types", [False, True])
def test_mol2_charge_requires_hydrogens(
    convert_ligand, smiles, has_hydrogens, expected_charge, has_gaff_types
):
    molecule = build_molecule(smiles, has_hydrogens)
    graph, summary = convert_ligand(format_mol2(molecule, has_gaff_types), "a.mol2")
    heavy_atoms = [atom for atom in molecule.GetAtoms() if atom.GetAtomicNum() > 1]
    assert not summary.unsanitized_ligands
    assert graph["partner_element"].tolist() == [atom.GetAtomicNum() for atom in heavy_atoms]
    assert graph["is_aromatic"].tolist() == [atom.GetIsAromatic() for atom in heavy_atoms]
    assert [charge for charge in graph["formal_charge"] if charge] == [expected_charge][
        : abs(expected_charge)
    ]


def test_metal_has_only_a_stated_charge(convert_ligand):
    text = format_mol2(build_molecule("C[N]([Fe](Cl)(Cl)(Cl)Cl)C", True))
    assert not convert_ligand(text, "a.mol2")[0]["formal_charge"].any()
    graph, _ = convert_ligand(text + "@<TRIPOS>UNITY_ATOM_ATTR\n3 1\ncharge 2\n", "a.mol2")
    assert graph["formal_charge"].tolist() == [0, 0, 2, 0, 0, 0, 0, 0]


def test_unsanitized_ligand_is_counted(convert_ligand):
    text = format_mol2(build_molecule("CC(C)(C)C", False)).replace("\n1 1 2 1", "\n1 1 2 2")
    _, summary = convert_ligand(text, "a.mol2")
    assert summary.unsanitized_ligands == {"with an impossible valence": 1}
    assert any("cannot sanitize" in note for note in summary.iter_notes())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("O.3", "??", "line 9: neither the atom type '..'"), ("2 2 3 1", "2 2 7 1", "line 12 is not"),
     ("2 2 3 1", "", "declares 2 BOND records"), ("12.0000", "12,0000", "line 7 is not")],
)  # fmt: skip
def test_invalid_mol2_error_names_line(convert_ligand, old, new, cause):
    with pytest.raises(GraphRecordError, match=rf"a\.mol2: .*{cause}"):
        convert_ligand(format_mol2(build_molecule("CCO", False)).replace(old, new), "a.mol2")


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize(
    ("name", "serialize"),
    [("a.sdf", Chem.MolToMolBlock), ("a.mol2", format_mol2), ("a.pdb", Chem.MolToPDBBlock)],
)
def test_ligand_without_3d_coordinates_is_rejected(convert_ligand, name, serialize, scale):
    molecule = Chem.MolFromSmiles("CC(N)CO")
    rdDepictor.Compute2DCoords(molecule)
    molecule.GetConformer().SetPositions(scale * molecule.GetConformer().GetPositions())
    with pytest.raises(GraphRecordError, match="no 3D coordinates"):
        convert_ligand(serialize(molecule), name)


def test_pdb_pose_matches_its_sdf(shared_data, convert_ligand):
    sdf = (shared_data / "training" / "pdbbind" / "1k9q" / "1k9q_ligand.sdf").read_text()
    expected, _ = convert_ligand(sdf, "a.sdf")
    graph, _ = convert_ligand(Chem.MolToPDBBlock(Chem.MolFromMolBlock(sdf)), "pose.pdb")
    assert graph["formal_charge"].any()
    for field in "partner_element", "partner_bond", "formal_charge":
        np.testing.assert_array_equal(graph[field], expected[field], field)


@pytest.mark.parametrize(
    ("shift", "name", "is_replaced"),
    [(0, "FK5", True), (0.8, "FK5", True), (30, "FK5", False), (0, "other", False)],
)
def test_ligand_replaces_only_the_same_molecule(
    shared_data, convert_ligand, shift, name, is_replaced
):
    text = (shared_data / "structures" / "biotite_3o5r.pdb").read_text()
    lines = [line for line in text.splitlines(True) if line.startswith("HETATM") and "FK5" in line]
    molecule = Chem.MolFromPDBBlock("".join(lines if name == "FK5" else lines[:3]))
    molecule.GetConformer().SetPositions(
        molecule.GetConformer().GetPositions() + np.array([shift, 0, 0])
    )
    graph, summary = convert_ligand(Chem.MolToMolBlock(molecule), "a.sdf", text, keep="ligands")
    assert graph["component_name"] == ["FK5", "ligand"][is_replaced:]
    assert summary.omitted_atoms["replaced by the molecule of --ligand"] == 57 * is_replaced


def test_peptide_that_is_also_the_ligand_is_stored_once(convert_ligand):
    peptide = format_pdb(build_peptide("GA", [HELIX] * 2, chain="B", origin=(0, 0, 9)))
    sdf = Chem.MolToMolBlock(Chem.MolFromPDBBlock(peptide))
    graph, _ = convert_ligand(sdf, "a.sdf", peptide + PROTEIN, per_chain=True)
    assert (graph["id"], graph["sequence"], graph.sizes["partner"]) == ("model_A", "AGS", 9)
