"""Decodes index rows into validated arrays.

`copies` computes the destination of each byte range in a batch's frames, `frames` splits that list
into blocks, and `blocks` reads and checksums them. `unpack` does the same for chunked graphs.
`batch_reader` applies these steps to many graphs, and `decoder` is the entry point.
"""
