"""One module per contender. Each module's docstring describes its configuration.

`write_dataset(workload, directory, items)` stores the graphs. An item is a dict of arrays, or the
result of `make_item(sample)` if the module defines it. `create_loader(workload, directory,
worker_count)` returns an iterable that yields one epoch of batches per iteration.
"""

NATIVE_FILE = "graphs.tfrecord"

# Read by both the `tfrecord` package and tf.data, whose modules cannot import each other.
EXAMPLES_FILE = "examples.tfrecord"

# Some peers need different settings for graphs below and above this size.
SMALL_GRAPH_BYTES = 32_000
