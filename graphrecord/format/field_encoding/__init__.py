"""The lossless encoding of numeric fields that format version 2 applies before zstd.

`content` defines the parts of an encoded graph, and `encode` creates them. `decode` decodes one
graph, and `decode_batch` many. docs/format.md specifies the bytes.
"""
