"""Detection of file types that are often mistaken for TFRecord files."""

import re

from graphrecord.tfrecord.framing import has_frame_header

_TEXT_SIGNATURE = rb"[\t\n\r -~]{12}"
_SIGNATURES = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the data. Run git lfs pull"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "an HTML or XML page, as a failed download leaves"),
    (rb"graphrecord index\n|\d+ \d+\r?\n", "an index. Name the data file instead"),
    (rb"PK\x03\x04", "a zip archive"),
    (rb"\x28\xb5\x2f\xfd", "a zstd stream. Decompress it first"),
    (_TEXT_SIGNATURE, "text, not a TFRecord file"),
)


def _find_signature(prefix: bytes) -> bytes | None:
    if has_frame_header(prefix):
        return None
    return next((signature for signature, _ in _SIGNATURES if re.match(signature, prefix)), None)


def detect_other_file_type(prefix: bytes) -> str | None:
    """Describe the non-TFRecord file type that starts with `prefix`, or return None."""
    signature = _find_signature(prefix)
    return f"this is {dict(_SIGNATURES)[signature]}" if signature else None


def is_plain_text(prefix: bytes) -> bool:
    """Return whether `prefix` starts a text file that is of no more specific known type."""
    return _find_signature(prefix) == _TEXT_SIGNATURE
