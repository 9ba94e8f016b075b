"""Plots one graph: its node coordinates and its contact map."""

import functools
import io
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphrecord.errors import GraphRecordError, escape_unprintable, import_extra
from graphrecord.model.arrays import Array, to_numpy
from graphrecord.model.graph import Graph, unchecked_graph
from graphrecord.model.roles import POINTS, get_fields_with_role
from graphrecord.model.schema import FieldSpec

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_POINTS = 20_000
_MAX_LINES = 20_000
_MAX_CELLS = 400  # Per side of the contact map.
_CONTACT_DISTANCE = 8.0  # In Å, for a structure that is stored without edges.
_POSITION_KEYWORDS = "pos", "coord", "xyz"
_MOLECULE_COLORS = {
    "DNA": "tan",
    "RNA": "rosybrown",
    "ligand": "magenta",
    "ion": "darkviolet",
    "water": "lightblue",
}
# Names come from the data, and must not be read as mathtext or TeX.
_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


class _PointCloud(NamedTuple):
    title: str
    over: str
    unit: str
    xyz: Array  # NaN for an element that has no coordinates.


class _EdgeList(NamedTuple):
    title: str
    sets: tuple[str, ...]  # The source set and the target set.
    endpoints: Array


def plot(graph: Graph, path: str | os.PathLike[str] | None = None) -> "Figure":
    """Return a matplotlib Figure of the coordinates and contact map of `graph`.

    If `path` is given, the figure is also saved there, in the format that its extension names.
    """
    import_extra("matplotlib", "plot")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not isinstance(graph, Graph):
        raise GraphRecordError(
            f"plot draws one Graph, not a {type(graph).__name__}. Pass reader[0] or "
            "batch.unbatch()[0]."
        )
    values = {name: to_numpy(value) for name, value in graph.items()}
    graph = unchecked_graph(graph.schema, graph.sizes, values)
    clouds = _find_point_clouds(graph)
    points = clouds[0] if clouds else None
    stored_edges, pair_spec = _find_stored_edges(graph), _find_pair_field(graph)
    edges = stored_edges[0] if stored_edges else None if pair_spec else _compute_contacts(points)
    if clouds[1:] and edges and edges.sets == (clouds[-1].over,) * 2:  # Only the ligand has bonds.
        edges = _compute_contacts(points) or edges
    if not (points or edges or pair_spec):
        raise GraphRecordError("This graph has no positions, edges or pair field to draw.")
    with rc_context(_STYLE):  # type: ignore[arg-type]
        panel_count = bool(points) + bool(edges or pair_spec)
        figure = Figure(figsize=(6.5 * panel_count, 6), layout="constrained")
        figure.suptitle(_format_label(_format_title(graph)))
        if points:
            axes = figure.add_subplot(1, panel_count, 1, projection="3d", computed_zorder=False)
            _draw_point_clouds(
                axes, graph, clouds, [edges, *stored_edges] if edges else stored_edges
            )
        if edges:
            _draw_contact_map(
                figure.add_subplot(1, panel_count, panel_count), graph, points, *edges
            )
        elif pair_spec:
            _draw_pair_field(
                figure.add_subplot(1, panel_count, panel_count), graph[pair_spec.name], pair_spec
            )
        if path is not None:
            formats = figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # pgf runs TeX
            if os.path.splitext(path)[1][1:].lower() not in formats:
                raise GraphRecordError(f"{path}: unsupported extension. Use .png, .svg or .pdf.")
            figure.savefig(os.path.expanduser(path), dpi=120)
    # Without this, notebooks display only pyplot figures, and pyplot never frees a figure.
    figure._repr_png_ = functools.partial(_render_png, figure)  # type: ignore[attr-defined]
    return figure


def _render_png(figure: "Figure") -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def _format_title(graph: Graph) -> str:
    name = graph["id"] if "id" in graph.schema else None
    name = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    sizes = f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges"
    return f"{name[:60]}: {sizes}" if isinstance(name, str) else sizes


def _format_label(text: str) -> str:
    return escape_unprintable(text)[:100]


def _find_point_clouds(graph: Graph) -> list[_PointCloud]:
    """Return the node coordinates, then those of any `partner_pos` atoms of a complex."""
    masks = get_fields_with_role(graph.schema, POINTS)
    found = [
        spec
        for spec in graph.schema.fields
        if len(spec.sets) == 1
        and spec.item_shape[-1:] in ((2,), (3,))
        and len(spec.item_shape) <= 2
        and all(spec.item_shape)
        and "float" in spec.dtype
        and (spec.name in masks or any(word in spec.name.lower() for word in _POSITION_KEYWORDS))
    ]
    found.sort(key=lambda spec: (spec.name != "pos", spec.sets != ("node",), len(spec.dims)))
    selected = found[:1] + [spec for spec in found[1:] if spec.name == "partner_pos"]
    return [_build_point_cloud(graph, spec, masks.get(spec.name, "")) for spec in selected]


def _build_point_cloud(graph: Graph, spec: FieldSpec, mask: str) -> _PointCloud:
    values, title = graph[spec.name].astype(np.float64), spec.name
    if mask in graph.schema and graph[mask].shape in (values.shape[:1], values.shape[:-1]):
        values[graph[mask] == 0] = np.nan
    if values.ndim == 3:  # A residue's atoms, or a trajectory's frames.
        has_ca = "CA" in spec.vocabulary[: values.shape[1]]
        values = values[:, spec.vocabulary.index("CA") if has_ca else 0]
        title = f"CA of {title}" if has_ca else f"{title}[:, 0]"
    xyz = np.pad(values, [(0, 0), (0, 3 - values.shape[1])])
    xyz[~np.isfinite(xyz).all(axis=1)] = np.nan
    return _PointCloud(title, spec.sets[0], spec.unit, xyz)


def _find_stored_edges(graph: Graph) -> list[_EdgeList]:
    """Return the stored edges, and the edges of mesh faces."""
    found = []
    indices = [spec for spec in graph.schema.fields if spec.into and spec.sets]
    for spec in sorted(indices, key=lambda spec: spec.name != "edge_index"):
        values = graph[spec.name].astype(np.int64)
        if spec.set_axis and spec.dims[0] == 2:
            found.append(_EdgeList(spec.name, (spec.into[0], spec.into[-1]), values))
        elif len(spec.into) == 1 and len(spec.dims) == 2:
            corners = values.T if spec.set_axis else values
            face_edges = np.stack([corners.ravel(), np.roll(corners, 1, axis=1).ravel()])
            found.append(_EdgeList(spec.name, spec.into * 2, face_edges))
    return found


def _compute_contacts(points: _PointCloud | None) -> _EdgeList | None:
    if points is None or points.unit != "angstrom":
        return None
    from scipy.spatial import KDTree

    valid_indices = np.flatnonzero(np.isfinite(points.xyz[:, 0]) & points.xyz.any(axis=1))
    close_pairs = valid_indices[
        KDTree(points.xyz[valid_indices]).query_pairs(_CONTACT_DISTANCE, output_type="ndarray")
    ].T
    return _EdgeList(
        f"within {_CONTACT_DISTANCE:g} Å",
        (points.over,) * 2,
        np.hstack([close_pairs, close_pairs[::-1]]),
    )


def _find_pair_field(graph: Graph) -> FieldSpec | None:
    found = [spec for spec in graph.schema.fields if len(spec.sets) == 2 and graph[spec.name].size]
    return min(found, key=lambda spec: len(spec.dims), default=None)


def _draw_point_clouds(
    axes: Any, graph: Graph, clouds: list[_PointCloud], edges: list[_EdgeList]
) -> None:
    marker_size = np.clip(3000 / max(sum(len(cloud.xyz) for cloud in clouds), 1), 1, 40)
    for cloud in clouds:
        drawn_indices = np.flatnonzero(np.isfinite(cloud.xyz[:, 0]))
        drawn_indices = drawn_indices[:: len(drawn_indices) // _MAX_POINTS + 1]
        for molecule_type, group_indices in _group_by_molecule_type(
            graph, cloud.over, drawn_indices
        ):
            style = {"c": group_indices, "cmap": "turbo", "s": marker_size}
            if molecule_type:  # Keep a ligand's few atoms visible among thousands.
                area = max(marker_size, 12) if molecule_type in ("ligand", "ion") else marker_size
                style = {
                    "color": _MOLECULE_COLORS[molecule_type],
                    "label": molecule_type,
                    "s": area,
                    "zorder": 3,
                }
            axes.scatter(*cloud.xyz[group_indices].T, depthshade=False, **style)
        if cloud_edges := next(
            (edge_list for edge_list in edges if edge_list.sets == (cloud.over,) * 2), None
        ):
            endpoints = cloud_edges.endpoints[
                :, :: cloud_edges.endpoints.shape[1] // _MAX_LINES + 1
            ]
            # One polyline with NaN breaks between edges renders far faster than a line per edge.
            path = np.concatenate(
                [cloud.xyz[endpoints.T], np.full((endpoints.shape[1], 1, 3), np.nan)], 1
            )
            width = np.clip(0.8 * len(cloud.xyz) / max(endpoints.shape[1], 1), 0.08, 0.8)
            axes.plot(*path.reshape(-1, 3).T, color="0.35", linewidth=width, alpha=0.7, zorder=0)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left")
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel="x", ylabel="y", zlabel="z")
    title, over, unit, _ = clouds[0]
    axes.set_title(_format_label(f"{title}{f' ({unit})' * bool(unit)}, coloured by {over} number"))


def _group_by_molecule_type(graph: Graph, over: str, indices: Array) -> list[tuple[str, Array]]:
    """Group `indices` by molecule type. Types with no assigned color come first, with name ""."""
    spec = next((spec for spec in graph.schema.fields if spec.name == "molecule_type"), None)
    if spec is None or spec.dims != (over,) or spec.is_string:
        return [("", indices)]
    codes = graph[spec.name][indices]
    type_names = {
        code: type_name
        for code, type_name in enumerate(spec.vocabulary)
        if type_name in _MOLECULE_COLORS
    }
    groups = [("", indices[~np.isin(codes, list(type_names))])]
    groups += [(type_name, indices[codes == code]) for code, type_name in type_names.items()]
    return [(type_name, group_indices) for type_name, group_indices in groups if len(group_indices)]


def _draw_contact_map(
    axes: Any,
    graph: Graph,
    points: _PointCloud | None,
    name: str,
    sets: tuple[str, ...],
    endpoints: Array,
) -> None:
    """Draw a contact map. Large graphs are binned into cells, to avoid an [N, N] array."""
    sizes = [max(graph.sizes[set_name], 1) for set_name in sets]
    shape = [min(size, _MAX_CELLS) for size in sizes]
    row, column = (((endpoints[i] + 0.5) * (shape[i] / sizes[i])).astype(np.int64) for i in (0, 1))
    cell = row * shape[1] + column
    counts = np.bincount(cell, minlength=shape[0] * shape[1]).astype(np.float64)
    counts[counts == 0] = np.nan
    image, label = counts, "edges per cell"
    if points and sets == (points.over,) * 2:
        length = np.linalg.norm(points.xyz[endpoints[0]] - points.xyz[endpoints[1]], axis=1)
        image = np.bincount(cell, length, len(counts)) / counts
        label = f"distance ({points.unit})" if points.unit else "distance"
    _draw_heatmap(axes, image.reshape(shape), sizes, f"contact map: {name}", label)
    axes.set(ylabel=_format_label(f"source {sets[0]}"), xlabel=_format_label(f"target {sets[1]}"))


def _draw_pair_field(axes: Any, values: Array, spec: FieldSpec) -> None:
    rows, columns = values.shape[:2]
    sample = np.abs(values[:: rows // 2000 + 1, :: columns // 2000 + 1]).astype(np.float64)
    image = np.linalg.norm(sample.reshape(*sample.shape[:2], -1), axis=2)
    _draw_heatmap(axes, image, [rows, columns], f"contact map: {spec.name}", "magnitude")
    axes.set(ylabel=_format_label(spec.sets[0]), xlabel=_format_label(spec.sets[1]))


def _draw_heatmap(axes: Any, image: Array, sizes: list[int], title: str, label: str) -> None:
    extent = (-0.5, sizes[1] - 0.5, sizes[0] - 0.5, -0.5)
    aspect = sizes[1] / sizes[0]
    drawn = axes.imshow(image, extent=extent, aspect=aspect, interpolation="nearest")
    axes.figure.colorbar(drawn, ax=axes, shrink=0.8, label=_format_label(label))
    axes.set_title(_format_label(title))
