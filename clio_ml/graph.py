"""Communities of graph nodes, by k-means on their properties. Edges play no part."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from clio_client.errors import DataError, ParamsError
from clio_ml.tables.fit import fit_table
from clio_ml.tables.writers.output import Outputs
from clio_ml.tables.writers.results import INDEX, members, write_communities

DISTANCE_TYPES: dict[Any, str] = {1: "euclidean", 2: "cosine", "euclidean": "euclidean", "cosine": "cosine"}


class Community(TypedDict):
    community: int
    ids: list[Any]


def fit_graph(
    graph: Any,
    start_ids: Sequence[Any] | None = None,
    k: int | None = None,
    distance_type: int | str = 1,
    node_schema_property: Sequence[str] | str | None = None,
    loop_num: int | None = None,
    *,
    id_column: str = "id",
    stream: bool = False,
    file: str | os.PathLike[str] | None = None,
    force: bool = False,
    **options: Any,
) -> list[Community] | Iterator[Community]:
    """Cluster the nodes of a NetworkX graph, or the rows of a table with their ids in `id_column`.

    `distance_type` is 1 (Euclidean) or 2 (cosine), and `loop_num` is the most iterations. There is one
    community for each of the k clusters, even an empty one. `options` are those of `fit_table`.
    """
    if distance_type not in list(DISTANCE_TYPES):
        raise ParamsError(f"distance_type must be 1 (Euclidean) or 2 (cosine), not {distance_type!r:.80}")
    if options.get("out") is not None:
        raise ParamsError("fit_graph writes only `file`; for the tables in `out`, call fit_table")
    ours = {"metric": DISTANCE_TYPES[distance_type], "columns": node_schema_property, "iters": loop_num}
    options |= {name: value for name, value in ours.items() if value is not None}
    with Outputs({"communities": file}, force, graph) as outputs:
        if hasattr(graph, "nodes") and hasattr(graph, "adj"):
            nodes = list(graph.nodes)
            starts = None if start_ids is None else _positions(nodes, start_ids, k)
            found = fit_table(_properties(graph, options), k, init_rows=starts, **options)
            ids = None
        else:
            found = fit_table(graph, k, id_column=id_column, start_ids=start_ids, **options)
            ids = pa.table(found.assignments).column(0).combine_chunks()
            nodes = ids.to_pylist()
        labels, count = np.asarray(found.assignments[INDEX]), len(found.counts)
        if file:
            write_communities(outputs, pa.array(map(str, nodes)) if ids is None else ids, labels, count)
    communities = (
        Community(community=label, ids=[nodes[row] for row in rows.tolist()])
        for label, rows in enumerate(members(labels, count))
    )
    return communities if stream else list(communities)


def _positions(nodes: list[Any], start_ids: Sequence[Any], k: int | None) -> list[int]:
    positions = {node: position for position, node in enumerate(nodes)}
    if k is not None and len(start_ids) != k:
        raise ParamsError(f"there are {len(start_ids)} start ids, but k is {k}")
    if unknown := [each for each in start_ids if each not in positions]:
        raise ParamsError(f"the start id {unknown[0]!r} is unknown: the graph has no such node")
    if len(set(start_ids)) < len(start_ids):
        raise ParamsError("start_ids names a node twice")
    return [positions[each] for each in start_ids]


def _properties(graph: Any, options: dict[str, Any]) -> dict[str, list[Any]]:
    """The nodes as a table. A node must have the properties that are named, unless means fill them in."""
    if options.get("missing") == "drop":
        raise ParamsError("nodes cannot be dropped here; pass a subgraph, or missing='mean'")
    nodes = dict(graph.nodes(data=True))
    names = dict.fromkeys(name for properties in nodes.values() for name in properties)
    table = {name: [properties.get(name) for properties in nodes.values()] for name in names}
    for name in options.get("columns", ()) if options.get("missing") != "mean" else ():
        for node, value in zip(nodes, table.get(name, ()), strict=False):
            if value is None:
                raise DataError(f"node {node!r} has no property {name!r}")
    return table
