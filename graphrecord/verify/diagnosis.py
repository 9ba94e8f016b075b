"""Diagnoses the cause of corruption from known byte patterns."""

from graphrecord.storage.files import DataFile

_SAMPLE_BYTES = 1 << 20
_TAIL_BLOCK_BYTES = 1 << 20


def diagnose_corruption(file: DataFile) -> list[str]:
    causes, sample = [], file.read(0, _SAMPLE_BYTES)
    # Every Example contains LF bytes as protobuf tags, and one follows a CR only by chance.
    if sample.count(b"\n") == sample.count(b"\r\n") > 1:
        causes.append(
            "every line feed follows a carriage return, as after a text-mode transfer (FTP in "
            "ASCII mode, Git's autocrlf). Copy the original again as binary"
        )
    elif len(sample) > 16 and sample.count("\ufffd".encode()) > max(2, len(sample) >> 12):
        causes.append("it was decoded and saved as text. Copy the original again as binary")
    end = file.size
    while end and not (
        block := file.read(start := max(end - _TAIL_BLOCK_BYTES, 0), end - start)
    ).strip(b"\0"):
        end = start
    end = end and start + len(block.rstrip(b"\0"))
    if file.size - end >= 16:
        causes.append(
            f"it has a zero-filled tail from byte {end:,}, as a crash or an unfinished download "
            "leaves"
        )
    return causes
