"""Builds the table of a file's graphs and detects missing, duplicate and reordered records."""

from array import array
from collections.abc import Iterable

from graphrecord.errors import IntegrityIssue
from graphrecord.format.index import LOST, Table, TableBuilder
from graphrecord.format.record_layout import TRAILER_BYTES, RecordLayout
from graphrecord.format.scan.spans import Span
from graphrecord.tfrecord.scanner import CorruptRegion

_EXTRA_LOST_BYTES = 1 << 22


class UnverifiedEndIssue(IntegrityIssue):
    """The file has no end mark, or lost more records than can be numbered."""


class EmptyFileIssue(IntegrityIssue):
    """The file has no bytes, which is valid only for an external file or with a matching index."""


def build_table(
    spans: Iterable[Span | CorruptRegion], path: str, size: int
) -> tuple[Table, list[IntegrityIssue]]:
    """Build a file's table. A lost graph keeps its row, so that record numbers do not shift."""
    validator = _SequenceValidator(path, size)
    for span in spans:
        if isinstance(span, CorruptRegion):
            validator.add_corrupt_region(span)
        else:
            validator.add_graph(span)
    validator.finish(size)
    return validator.rows.build(), validator.issues


def describe_schema_conflict(record_layout: RecordLayout, expected: RecordLayout) -> str:
    return (
        record_layout.schema.describe_difference(expected.schema)
        or "its fields are in another order"
    )


class _SequenceValidator:
    """Tracks record order. One writer produces one sequence; `cat` gives a file several."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.rows = TableBuilder(None)
        self.issues: list[IntegrityIssue] = []
        self.sequence_start = 0
        self.previous: Span | None = None
        self.corrupt_region_count = 0  # Corrupt regions since the last valid graph.
        # Ordinals are untrusted, so limit the number of lost rows that they can create.
        self.lost_bytes_budget = size + _EXTRA_LOST_BYTES

    def report_issue(
        self,
        cause: str,
        offset: int,
        record: int | None = None,
        issue_type: type[IntegrityIssue] = IntegrityIssue,
    ) -> None:
        record = len(self.rows) + self.corrupt_region_count if record is None else record
        self.issues.append(issue_type(self.path, cause, record, offset))

    def add_corrupt_region(self, region: CorruptRegion) -> None:
        self.report_issue(region.cause, region.offset)
        self.corrupt_region_count += 1

    def add_graph(self, span: Span) -> None:
        rows, previous = self.rows, self.previous
        if rows.record_layout is None:
            rows.record_layout = span.record_layout
        elif (
            span.record_layout is not rows.record_layout
            and span.record_layout.prefix != rows.record_layout.prefix
        ):
            conflict = describe_schema_conflict(span.record_layout, rows.record_layout)
            self.add_corrupt_region(
                CorruptRegion(
                    span.offset, f"its schema differs from the first record's: {conflict}"
                )
            )
            return
        row = self.sequence_start + span.ordinal
        ended = previous is not None and previous.last
        if 0 <= row < len(rows) and not (
            span.ordinal == 0 and (ended or self.corrupt_region_count)
        ):
            if rows.kinds[row] == LOST:
                self._restore_lost_row(row, span)
                return
            if rows.crcs[row] == span.crc:
                self.report_issue("this record appears a second time", span.offset, row)
                return
        if row < len(rows) or ended:
            if not ended:
                self._end_sequence(span.offset, span.ordinal)
            self.sequence_start, previous = len(rows), None
        missing = self.sequence_start + span.ordinal - len(rows)
        if missing > self.corrupt_region_count:
            cause = f"ordinal {span.ordinal:,} comes early: {missing:,} record(s) are missing here"
            self.lost_bytes_budget -= (
                needed_bytes := missing * (span.record_layout.head_bytes + TRAILER_BYTES)
            )
            issue_type = IntegrityIssue
            if self.lost_bytes_budget < 0:
                self.lost_bytes_budget += needed_bytes
                self.sequence_start -= missing - self.corrupt_region_count
                cause += ", too many to number, so later records are counted without them"
                missing, issue_type = self.corrupt_region_count, UnverifiedEndIssue
            self.report_issue(cause, span.offset, len(rows), issue_type)
        elif not missing and span.previous_crc != (previous.crc if previous else 0):
            self.report_issue("it was not written after the record that precedes it", span.offset)
        self._add_lost_rows(missing, span.offset)
        rows.add(*span[:5])
        self.previous, self.corrupt_region_count = span, 0

    def _restore_lost_row(self, row: int, span: Span) -> None:
        self.report_issue("this record is out of order", span.offset, row)
        rows, width = self.rows, len(span.sizes)
        rows.offsets[row], rows.lengths[row], rows.crcs[row], rows.kinds[row] = span[:4]
        rows.sizes[row * width : (row + 1) * width] = array("q", span.sizes)

    def _add_lost_rows(self, count: int, offset: int) -> None:
        if not count:
            return
        sizes = (0,) * (self.rows.record_layout.size_count if self.rows.record_layout else 0)
        for _ in range(count):
            self.rows.add(offset, 0, 0, LOST, sizes)

    def _end_sequence(self, offset: int, explained_region_count: int = 0) -> None:
        if not self.corrupt_region_count:
            cause = "the file is truncated: its last record is not marked as the last"
            self.report_issue(cause, offset, issue_type=UnverifiedEndIssue)
        lost = max(self.corrupt_region_count - explained_region_count, 0)
        self._add_lost_rows(lost, offset)
        self.corrupt_region_count -= lost

    def finish(self, size: int) -> None:
        if not size:
            cause = "the file is empty, and no index says it should be"
            self.issues.append(EmptyFileIssue(self.path, cause))
        elif not (self.previous and self.previous.last):
            self._end_sequence(size)
