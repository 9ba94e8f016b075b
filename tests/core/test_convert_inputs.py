"""Archives, compressed files, list files and --id-pattern."""

import bz2
import errno
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
import zstandard

from graphrecord import Graph, GraphRecordError, Reader, Writer, convert_files
from graphrecord.commands.convert import main
from graphrecord.external import compressed

STRUCTURES = Path(__file__).parents[2] / "fixtures" / "structures"
PDB, CIF, DIMER = (
    (STRUCTURES / name).read_bytes() for name in ("helix.pdb", "hairpin.cif", "two_chains.cif")
)
OUTPUT_PATH = "out.tfrecord"
COMPRESSORS = {".gz": gzip, ".tgz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstandard}


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(inputs, **options):
    return convert_files(inputs, OUTPUT_PATH, workers=1, overwrite=True, **options)


def read_node_counts():
    return [(graph["id"], graph.num_nodes) for graph in Reader(OUTPUT_PATH)]


def write_members(name, members):
    """Write `members` to a directory, or to the archive type that the suffix of `name` selects."""
    stream, suffix = io.BytesIO(), Path(name).suffix
    if not suffix:
        for member, data in members.items():
            Path(name, member).parent.mkdir(parents=True, exist_ok=True)
            Path(name, member).write_bytes(data)
        return name
    if suffix == ".zip":
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, data in members.items():
                archive.writestr(member, data)
    else:
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    data = stream.getvalue()
    Path(name).write_bytes(COMPRESSORS[suffix].compress(data) if suffix in COMPRESSORS else data)
    return name


@pytest.mark.parametrize("suffix", ["tar", "tgz", "tar.bz2", "tar.xz", "tar.zst", "zip"])
def test_archive_entries_convert_once_without_extraction(suffix):
    members = {
        "AF-1.cif.gz": gzip.compress(CIF),
        "AF-1.pdb.gz": gzip.compress(PDB),
        "AF-1-confidence.json.gz": gzip.compress(b"{}"),
        "../../up.pdb": PDB,
        "._up.pdb": b"junk",
        "README": b"Structures.",
    }
    summary = convert(name := write_members(f"proteome.{suffix}", members))
    assert read_node_counts() == [("AF-1", 32), ("up", 32)]
    assert summary.twins == [f"{name}/AF-1.cif.gz"]
    others = "AF-1-confidence.json.gz", "._up.pdb", "README"
    assert summary.left_out == [f"{name}/{other}" for other in others]
    assert set(os.listdir()) == {name, OUTPUT_PATH, f"{OUTPUT_PATH}.index"}


@pytest.mark.parametrize("corruption", ["truncated in data", "truncated at header", "bad header"])
def test_corrupt_or_truncated_tar_is_rejected(corruption):
    with tarfile.open(write_members("a.tar", {"a.pdb": PDB, "b.pdb": PDB})) as archive:
        offset = archive.getmember("b.pdb").offset
    data = Path("a.tar").read_bytes()
    tails = {
        "truncated in data": data[offset : offset + 900],
        "bad header": b"?" + data[offset + 1 :],
    }
    Path("a.tar").write_bytes(data[:offset] + tails.get(corruption, b""))
    with pytest.raises(GraphRecordError, match="incomplete or corrupt tar archive"):
        convert("a.tar")


@pytest.mark.parametrize("name", ["a.tgz", "a.tar.bz2", "a.tar.xz", "a.tar.zst", "a.zip"])
def test_truncated_archive_is_rejected(name):
    data = Path(write_members(name, {"a.pdb": PDB, "b.cif": CIF})).read_bytes()
    Path(name).write_bytes(data[:-4])
    with pytest.raises(GraphRecordError, match=rf"^{name}: .*Download or copy it again"):
        convert(name)


def test_zip_checksum_and_size_limit_are_enforced(monkeypatch):
    data = bytearray(Path(write_members("a.zip", {"a.pdb": PDB})).read_bytes())
    data[300] ^= 1
    Path("b.zip").write_bytes(data)
    with pytest.raises(GraphRecordError, match=r"b\.zip: incomplete or corrupt zip"):
        convert("b.zip")
    monkeypatch.setattr(compressed, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(GraphRecordError, match=r"a\.pdb decompresses to more than 1,000 bytes"):
        convert("a.zip")


def test_archive_without_structures_fails_only_as_explicit_input():
    write_members("in", {"a.pdb": PDB})
    write_members("in/code.zip", {"run.py": b""})
    assert convert("in").left_out == ["in/code.zip"]
    with pytest.raises(GraphRecordError, match="contains no structure file"):
        convert(["in", "in/code.zip"])


@pytest.mark.parametrize("name", ["a.tgz", "a.zip"])
def test_custom_read_function_receives_archive_members(name):
    def read(path):
        return Graph(context={"id": f"{path.parent.name}/{path.name}", "text": path.read_text()})

    write_members(
        name, {"up/1.xyz": b"a", "up/1.json": b"b", "../../down/2": b"c", "up/.hidden": b""}
    )
    convert(name, read=read)
    actual = [(graph["id"], graph["text"]) for graph in Reader(OUTPUT_PATH)]
    assert actual == [("up/1.xyz", "a"), ("up/1.json", "b"), ("down/2", "c")]
    assert set(os.listdir()) == {name, OUTPUT_PATH, f"{OUTPUT_PATH}.index"}


@pytest.mark.parametrize(
    ("error_code", "message"), [(errno.ENOSPC, "No space left"), (errno.EIO, "Input/output error")]
)
def test_skip_bad_does_not_suppress_disk_errors(error_code, message):
    def read(path):
        raise OSError(error_code, os.strerror(error_code))

    with pytest.raises(GraphRecordError, match=f"cannot (write|be read): {message}"):
        convert(STRUCTURES, read=read, skip_bad=True)


def test_list_file_order_is_preserved():
    text = f'\ufeff# mine\r\n"{STRUCTURES}/two_chains.cif"\r\n\r\n {STRUCTURES}/helix.pdb \r\n'
    Path("list.txt").write_text(text)
    assert main(["--list-file", "list.txt", "-o", OUTPUT_PATH, "--workers", "1"]) == 0
    assert read_node_counts() == [("two_chains", 30), ("helix", 32)]


@pytest.mark.parametrize("source", ["in", "in.zip"])
@pytest.mark.parametrize(
    "text",
    [
        "1abc.B\n2xyz.A\n2xyz.B\n",
        "PDBchain len method resol\n1ABCB 14 XRAY 1.50\n2XYZA 16 XRAY 2.00\n2XYZB 14 NMR NA\n",
        "pdb,chain\n1abc,B\n2xyz,A,B\n",
        "1abc_B\n2xyz\n",
    ],
)
def test_list_file_selects_entries_and_chains(source, text):
    write_members(source, dict.fromkeys(["1abc.cif", "2xyz.cif", "3def.cif"], DIMER))
    Path("list").write_text(text)
    summary = convert(source, list_file="list", per_chain=True)
    assert Reader(OUTPUT_PATH).column("id") == ["1abc_B", "2xyz_A", "2xyz_B"]
    assert summary.unchosen == [f"{source}/3def.cif"]


def test_list_file_selects_chains_per_path():
    write_members("my set", dict.fromkeys(["a.cif", "b.cif"], DIMER))
    Path("list").write_text("my set/b.cif\tB\nmy set/a.cif A\nmy set/a.cif B\n")
    convert([], list_file="list", per_chain=True)
    assert Reader(OUTPUT_PATH).column("id") == ["b_B", "a_A", "a_B"]


def test_listed_entry_missing_from_inputs_is_bad_input():
    write_members("in", {"1abc.pdb": PDB})
    Path("list").write_text("1abcA\n9zzzA\n")
    with pytest.raises(GraphRecordError, match="list, line 2: '9zzzA' is not a file, and no input"):
        convert("in", list_file="list")
    assert [name for name, _ in convert("in", list_file="list", skip_bad=True).bad] == [
        "list, line 2"
    ]
    with pytest.raises(GraphRecordError, match="also pass the directory"):
        convert([], list_file="list")


@pytest.mark.parametrize("source", ["in", "in.tgz"])
def test_id_pattern_extracts_ids_and_filters_structures(source):
    write_members(source, {"1abc/1abc_pocket.pdb": PDB, "1abc/1abc_protein.pdb": PDB})
    assert convert(source, id_pattern="(.*)_protein").unchosen == [f"{source}/1abc/1abc_pocket.pdb"]
    assert read_node_counts() == [("1abc", 32)]
    with pytest.raises(GraphRecordError, match="both have the id '1abc'"):
        convert(source, id_pattern="(.*)_")
    with pytest.raises(GraphRecordError, match="finds no id in names such as"):
        convert(source, id_pattern="(.*)_ligand")


def test_id_pattern_applies_to_tfrecord_ids():
    with Writer("in.tfrecord") as writer:
        writer.write(Graph(context={"id": "AF-Q5-F1"}))
    convert("in.tfrecord", id_pattern="AF-(.*)-F1")
    assert Reader(OUTPUT_PATH).column("id") == ["Q5"]
    for pattern, message in ("x(y)", "finds no id"), ("AF", "capture group"), ("(", "not a reg"):
        with pytest.raises(GraphRecordError, match=message):
            convert("in.tfrecord", id_pattern=pattern)
