"""Plots the results of the loading section."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cases import CASES

SUFFIXES = (".svg", ".png")
_LABELS = {
    "graphrecord-dataset": "graphrecord, dataset batches",
    "graphrecord-loader": "graphrecord, DataLoader batches",
    "arrow": "mapped Arrow",
    "lance": "Lance",
    "tfrecord": "tfrecord package",
    "lmdb": "LMDB + pickle",
    "pyg-on-disk": "PyG OnDiskDataset",
    "array-record": "ArrayRecord",
    "webdataset": "WebDataset",
    "litdata": "LitData",
    "litdata-pyg": "LitData, PyG serializer",
    "tf.data": "tf.data",
}


def plot_results(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """Save a bar chart of `rows` to `path`, with one panel per workload and worker count."""
    import matplotlib
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    panels = {
        worker_count: [
            k for k in _LABELS if any((r["case"], r["workers"]) == (k, worker_count) for r in rows)
        ]
        for worker_count in sorted({row["workers"] for row in rows})
    }
    heights = [len(labels) for labels in panels.values()]
    size = (2.4 + 2.9 * len(workloads), 0.7 + 0.24 * sum(heights) + 0.4 * len(panels))
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(
        len(panels),
        len(workloads),
        sharex="col",
        sharey="row",
        squeeze=False,
        height_ratios=heights,
    )
    native_labels = {case.label for case in CASES if case.is_native}
    rates = {(r["workload"], r["workers"], r["case"]): r["graphs_per_second"] for r in rows}
    for axes_row, (worker_count, labels) in zip(grid, panels.items(), strict=True):
        colours = ["#1f6fb4" if k in native_labels else "#858c94" for k in labels]
        for axes, workload in zip(axes_row, workloads, strict=True):
            values = [rates.get((workload, worker_count, label), 0) for label in labels]
            bars = axes.barh([_LABELS[label] for label in labels], values, color=colours)
            axes.bar_label(bars, [f"{v:,.0f}" if v else "" for v in values], padding=3, size=9)
            axes.set_title(f"{workload}, {worker_count or 'no'} workers", loc="left", size=10)
            axes.set_xticks([])
            axes.margins(x=0.28, y=0.02)
            axes.tick_params(length=0, labelsize=9)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes_row[0].invert_yaxis()
    figure.suptitle("Graphs per second into batches (more is better)", weight="bold")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmark"}):
        figure.savefig(path, dpi=90, metadata={"Date": None})
