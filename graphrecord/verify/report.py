"""The verification result of one file."""

from collections import Counter
from dataclasses import dataclass, field

from graphrecord.errors import IntegrityIssue
from graphrecord.storage.files import StorageError


@dataclass
class Report:
    path: str
    record_count: int = 0
    is_external: bool = False  # Written by another program.
    issues: list[IntegrityIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    nan_counts: Counter[str] = field(default_factory=Counter)  # Value counts, by field.
    infinity_counts: Counter[str] = field(default_factory=Counter)
    schema_bytes: bytes = b""
    check_error: str | None = None  # Why the file could not be checked.

    def merge(self, other: "Report") -> None:
        """Merge the report of another slice of the same file."""
        self.record_count += other.record_count
        self.issues += other.issues
        self.nan_counts += other.nan_counts
        self.infinity_counts += other.infinity_counts
        self.check_error = self.check_error or other.check_error


def make_error_report(path: str, error: Exception) -> Report:
    if isinstance(error, StorageError):
        return Report(path, check_error=str(error))
    return Report(path, check_error=f"{path}: {str(error).removeprefix(f'{path}: ')}")
