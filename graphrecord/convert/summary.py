"""The summary of a conversion, which accounts for every input."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from graphrecord.convert.archives import MAX_LISTED_NAMES, ArchiveListing
from graphrecord.convert.duplicate_ids import find_duplicate_hashes
from graphrecord.convert.labels.table import LabelTable
from graphrecord.convert.source import COUNTER_SEPARATOR, hash_ids
from graphrecord.convert.task_outputs import read_task_result
from graphrecord.errors import GraphRecordError, escape_unprintable
from graphrecord.storage.volume import Volume

SKIPPED_SUFFIX = ".skipped.txt"
_RECORD = re.compile(r"record [\d,]+")


@dataclass
class Summary:
    """The result of `convert_files`. `str(summary)` is the command's one-line report.

    Attributes:
        output: Path of the output.
        graphs, nodes, edges, files: Totals written.
        resumed: Number of graphs reused from an interrupted conversion.
        bad: (name, cause) of each input skipped by `skip_bad`.
        dropped: (name, cause) of each graph dropped for a missing label or by `featurise`.
        left_out: Files in an unsupported format.
        twins: Archive members that duplicate a converted entry in another format.
        unchosen: Files excluded by `id_pattern` or `list_file`.
        unnamed: For each of those three lists, the number of archive members not listed in it.
        known: Number of graphs skipped because their id is in the `like` dataset.
        shared_ids: Ids of more than one graph.
        with_gaps: Number of graphs kept with a missing label.
        unused_labels: Number of ids in the label table that match no graph.
        omitted: Count of structure parts that the graphs do not contain, by category ("ligand").
        kept_by: For each category in `omitted`, the option that would keep it.
        omitted_atoms: Count of the converted models' heavy atoms that no graph contains, by reason.
        unsanitized_ligands: Count of `ligand` files that RDKit cannot sanitize, by cause.
    """

    output: str
    graphs: int = 0
    nodes: int = 0
    edges: int = 0
    files: int = 0
    resumed: int = 0
    bad: list[tuple[str, str]] = field(default_factory=list)
    dropped: list[tuple[str, str]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    twins: list[str] = field(default_factory=list)
    unchosen: list[str] = field(default_factory=list)
    unnamed: Counter[str] = field(default_factory=Counter)
    known: int = 0
    shared_ids: list[str] = field(default_factory=list)
    with_gaps: int = 0
    unused_labels: int = 0
    omitted: Counter[str] = field(default_factory=Counter)
    kept_by: dict[str, str] = field(default_factory=dict)
    omitted_atoms: Counter[str] = field(default_factory=Counter)
    unsanitized_ligands: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        if not self.files:
            return f"{self.output}: nothing is new, so nothing was written."
        shards = f" in {self.files:,} shards" if self.files > 1 else ""
        sizes = f" with {self.nodes:,} nodes and {self.edges:,} edges" if self.nodes else ""
        return f"{self.output}: wrote {_format_count(self.graphs, 'graph')}{sizes}{shards}."

    def iter_notes(self) -> Iterator[str]:
        for noun, count in (+self.omitted).items():
            yield f"Left out: {_format_count(count, noun)}, which {self.kept_by[noun]} would keep."
        for counter, text in (
            (self.omitted_atoms, "Heavy atoms not stored"),
            (self.unsanitized_ligands, "Ligands that RDKit cannot sanitize, stored as written"),
        ):
            if counts := [f"{count:,} {key}" for key, count in counter.most_common()]:
                yield f"{text}: {'; '.join(counts)}."
        skipped_file_note = f"listed in {self.output}{SKIPPED_SUFFIX}"
        for count, noun, text in (
            (self.resumed, "graph", "Reused from an interrupted conversion"),
            (
                len({name for name, _ in self.bad}),
                "input",
                f"Skipped as bad, whole or in part, and {skipped_file_note}",
            ),
            (len(self.dropped), "graph", f"Dropped, and {skipped_file_note}"),
            (self.known, "graph", "Skipped, as the existing dataset has their ids"),
            (self.with_gaps, "graph", "Kept with a missing label"),
            (self.unused_labels, "id", f"In the table but in no {'new ' * bool(self.known)}graph"),
        ):
            if count:
                yield f"{text}: {_format_count(count, noun)}."
        for attribute, text in (
            ("left_out", "Left out, as the file type is not supported"),
            ("twins", "Left out, as the archive has the same entry in another file"),
            ("unchosen", "Left out by --id-pattern or --list-file"),
            ("shared_ids", "Ids that several graphs share"),
        ):
            if names := getattr(self, attribute):
                remaining_count = len(names[5:]) + self.unnamed[attribute]
                suffix = f" and {remaining_count:,} more" if remaining_count else ""
                yield f"{text}: {', '.join(names[:5])}{suffix}."

    def add_archive(self, listing: ArchiveListing) -> None:
        for attribute, (names, count) in listing.skipped_members.items():
            stored_names = getattr(self, attribute)
            names = names[: max(0, MAX_LISTED_NAMES - len(stored_names))]
            stored_names += names
            self.unnamed[attribute] += count - len(names)

    def add_task_results(
        self, volume: Volume, task_outputs: list[str], labels: LabelTable | None
    ) -> None:
        hashes = bytearray()  # Far smaller than the ids.
        graph_ids_by_label: dict[str, str] = {}
        for task_result in volume.map_concurrently(partial(read_task_result, volume), task_outputs):
            self.graphs += task_result.graphs
            self.nodes += task_result.nodes
            self.edges += task_result.edges
            self.known += task_result.known
            self.with_gaps += task_result.with_gaps
            self.bad += [(name, cause) for name, cause in task_result.bad]
            self.dropped += [(name, cause) for name, cause in task_result.dropped]
            for category, count in task_result.omitted.items():
                counter, separator, key = category.partition(COUNTER_SEPARATOR)
                if separator:
                    getattr(self, counter)[key] += count
                else:
                    self.omitted[category] += count
                    self.kept_by[category] = task_result.kept_by[category]
            hashes += hash_ids(task_result.ids)
            for label_id, graph_id in task_result.matched:
                if (
                    first_id := graph_ids_by_label.setdefault(label_id, graph_id)
                ) != graph_id and labels:
                    raise GraphRecordError(
                        f"{labels.settings.table_path}: id {label_id!r} matches the graphs "
                        f"{first_id!r} "
                        f"and {graph_id!r}, which differ only in case. Give each a row with its "
                        "exact id, and an empty cell if it has no label."
                    )
        # Deduplicate: a corrupt record may be reported when its file is opened and when it is read.
        bad_by_location: dict[tuple[str, str], tuple[str, str]] = {}
        for name, cause in self.bad:
            record = _RECORD.match(cause)
            bad_by_location.setdefault((name, record[0] if record else cause), (name, cause))
        self.bad = list(bad_by_location.values())
        self.unused_labels = labels.id_count - len(graph_ids_by_label) if labels else 0
        if duplicate_hashes := find_duplicate_hashes(hashes):
            ids = (
                name
                for task_output in task_outputs
                for name in read_task_result(volume, task_output).ids
            )
            self.shared_ids = list(
                dict.fromkeys(n for n in ids if hash_ids([n]) in duplicate_hashes)
            )

    def iter_skipped_lines(self) -> Iterator[bytes]:
        for name, cause in self.bad + self.dropped:
            yield f"{escape_unprintable(name)}\t{escape_unprintable(cause)}\n".encode()


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
