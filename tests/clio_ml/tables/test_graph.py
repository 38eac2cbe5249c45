from pathlib import Path

import networkx as nx
import pandas as pd
import pytest

import clio_ml as cm
from tests.clio_ml.tables.files import columns_of

NODES = {9: (1, 0), 4: (0, 1), 2: (10, 1), 7: (1, 10), 5: (9, 0)}
PROPERTIES = ["a", "b"]


@pytest.fixture
def graph():
    graph = nx.DiGraph()
    graph.add_nodes_from((node, {"a": a, "b": b, "age": 99 * node}) for node, (a, b) in NODES.items())
    graph.add_edge(9, 7)
    return graph


@pytest.mark.parametrize(("distance_type", "groups"), [(1, [[2, 5], [9, 4, 7]]), (2, [[9, 2, 5], [4, 7]])])
def test_a_graph_and_its_node_table_agree(graph, distance_type, groups):
    expected = [{"community": at, "ids": ids} for at, ids in enumerate(groups)]
    table = pd.DataFrame.from_dict(dict(graph.nodes(data=True)), "index").rename_axis("id")
    for source in (graph, table):
        assert cm.fit_graph(source, [2, 4], 2, distance_type, PROPERTIES, 3) == expected
    streamed = cm.fit_graph(graph, [2, 4], 2, distance_type, PROPERTIES, 3, stream=True, file="communities")
    assert next(streamed) == expected[0]
    assert columns_of("communities")["ids"] == [",".join(map(str, ids)) for ids in groups]


def test_equal_starts_leave_an_empty_community():
    with pytest.warns(cm.ClioWarning):
        found = cm.fit_graph({"id": ["p", "q"], "a": [1, 1]}, start_ids=["p", "q"])
    assert [each["ids"] for each in found] == [["p", "q"], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_ids": [0, 1]}, "start id 0 is unknown"),
        ({"start_ids": [2, 2]}, "twice"),
        ({"start_ids": [2, 4], "k": 3}, "2 start ids, but k is 3"),
        ({"k": 2, "out": "tables"}, "call fit_table"),
        ({"k": 2, "distance_type": 3}, "distance_type"),
        ({"k": 2, "node_schema_property": ["a", "c"]}, "node 4 has no property 'c'"),
    ],
)
def test_mistakes(graph, options, message):
    graph.nodes[9]["c"] = 1
    with pytest.raises(ValueError, match=message):
        cm.fit_graph(graph, **options)


def test_the_command_writes_communities(clio):
    Path("t.csv").write_text('node,a\n007,0\n7,10\n"x,y",1\n')
    clio("kmeans t.csv --id-column node --start-ids 7,007 --out out --communities c.csv")
    assert columns_of("c.csv") == {"community": ["0", "1"], "ids": ["7", '007,"x,y"']}
