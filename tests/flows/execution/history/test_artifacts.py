"""Users' names stay text in the UI."""

import networkx as nx

from crlflow.execution.history.artifacts import graph_text


def test_the_graph_is_drawn_with_its_names_as_text(tmp_path):
    graph = nx.DiGraph()
    graph.add_edge('a"]-->|<b>', "end", weight=-0.5, support=0.9, kind="ancestral")
    graph.add_edge("end", "C", weight=0.8, support=1.0, kind="direct")
    nx.write_graphml(graph, tmp_path / "graph.graphml")
    lines = graph_text(tmp_path / "graph.graphml").splitlines()
    assert lines[2:7] == [
        'n0["end"]',
        'n1["C"]',
        'n2["a#34;#93;#45;#45;#62;#124;#60;b#62;"]',
        'n0 -->|"+0.80"| n1',
        'n2 -.->|"-0.50"| n0',
    ]
    assert lines[-1] == r'| a"\]--\>\|\<b\> | end | -0.50 | 0.90 | ancestral |'
