"""Handmade graphs, against networkx and against brute force."""

import itertools
import json

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradkeel import Graph, analyze_graph
from gradkeel.graph import AnalysisConfig, Node
from gradkeel.graph._analysis.memory import reserved_bytes

MIB = 1 << 20


@st.composite
def graphs(draw):
    nodes = []
    for index in range(draw(st.integers(1, 12))):
        needs = draw(st.lists(st.integers(0, index - 1), max_size=3)) if index else []
        shape, time = (draw(st.integers(1, 99)),), draw(st.integers(0, 9)) / 3000
        nodes.append((index, "arithmetic", needs, shape, time))
    return Graph(draw(st.permutations(nodes)))


def network_of(graph):
    network = nx.DiGraph((need, node.id) for node in graph for need in node.dependencies)
    network.add_nodes_from(node.id for node in graph)
    return network


def all_paths(network):
    pairs = itertools.product(network, repeat=2)
    return [path for start, end in pairs for path in nx.all_simple_paths(network, start, end)]


@given(graphs())
def test_paths_and_slack_match_a_search_of_all_paths(graph):
    analysis, network = analyze_graph(graph), network_of(graph)
    paths, found = all_paths(network), analysis.bottlenecks
    lengths = [sum(graph[x].time for x in path) for path in paths]
    assert found.length == pytest.approx(max(lengths))
    assert lengths[paths.index(list(found.critical_path))] == pytest.approx(max(lengths))
    for node in graph:
        through = max(x for x, path in zip(lengths, paths, strict=True) if node.id in path)
        assert found.slack[node.id] == pytest.approx(max(lengths) - through)
        assert node.depth == max(len(path) - 1 for path in paths if path[-1] == node.id)
        assert all(graph[need].position < node.position for need in node.dependencies)
    assert all(found.slack[x] == 0 for x in found.critical_path)
    assert {x.id for x in found.slow_nodes} == {x.id for x in graph if x.time > 1e-3}

    span = max(sum(graph[x].flops for x in path) for path in paths)
    assert analysis.flops.parallelism == sum(node.flops for node in graph) / span
    assert analysis.flops.depth == max(map(len, paths))
    for branches in found.parallel_branches:
        for first, second in itertools.permutations(branches.chains, 2):
            assert not nx.has_path(network, first[0], second[-1])


@given(graphs())
def test_statistics_match_networkx(graph):
    found, network = analyze_graph(graph).statistics, network_of(graph)
    distances = nx.all_pairs_shortest_path_length(network.to_undirected())
    assert found.diameter == max(max(each.values()) for _, each in distances)
    assert found.clustering == pytest.approx(nx.average_clustering(network.to_undirected()))
    assert (found.edges, found.depth) == (network.size(), nx.dag_longest_path_length(network))
    assert set(found.roots) == {x for x, degree in network.in_degree if not degree}
    assert set(found.leaves) == {x for x, degree in network.out_degree if not degree}
    assert found.max_fan_in == max(degree for _, degree in network.in_degree)
    assert found.max_fan_out == max(degree for _, degree in network.out_degree)
    assert len(found.strongly_connected_components) == len(graph)


@given(graphs())
def test_memory_and_data_flow_match_a_run(graph):
    analysis, network = analyze_graph(graph), network_of(graph)
    flow, alive, done, moments = analysis.data_flow, set(), set(), []
    for node in graph:
        moments.append(alive := alive | {node.id})
        assert {value.name for value in flow.live_at(node.id)} == set(map(str, alive))
        assert set(flow.lifetimes[str(node.id)].uses) == set(network[node.id])
        done.add(node.id)
        alive = {x for x in alive if not network[x] or not done.issuperset(network[x])}
    assert list(flow.live_counts.values()) == list(map(len, moments))
    assert analysis.memory.peak == max(sum(graph[x].bytes for x in each) for each in moments)
    assert analysis.memory.total == sum(node.bytes for node in graph)

    saved = 0
    for buffer in flow.shared_buffers:
        sharing = set(map(int, buffer.values))
        assert all(len(sharing & each) <= 1 for each in moments)
        assert buffer.bytes == max(graph[x].bytes for x in sharing)
        saved += sum(graph[x].bytes for x in sharing) - buffer.bytes
    assert flow.bytes_saved == saved


def test_a_chain_needs_two_buffers_and_a_fork_has_two_branches():
    chain = Graph((x, "relu", [x - 1] * (x > 0), (25,)) for x in range(7))
    assert analyze_graph(chain).data_flow.bytes_saved == 400
    times = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 1}
    needs = {"a": "", "b": "a", "c": "b", "d": "a", "e": "cd"}
    fork = Graph(Node(x, "custom", list(needs[x]), time=times[x]) for x in times)
    (branches,) = analyze_graph(fork).bottlenecks.parallel_branches
    assert (branches.chains, branches.saving) == ((("b", "c"), ("d",)), 4)


def test_without_times_the_path_goes_by_flops():
    nodes = [("x", "input", [], (2, 3)), ("a", "relu", ["x"], (2, 3)), ("b", "relu", ["a"], (2, 3))]
    found = analyze_graph(Graph([*nodes, ("y", "matmul", ["x"], (2, 4))])).bottlenecks
    assert (found.measure, found.critical_path, found.length) == ("flops", ("x", "y"), 48)
    assert found.slow_nodes is None


@pytest.mark.parametrize(
    ("events", "reserved"),
    [
        ([(0, 1), (1, MIB)], 2),
        ([(0, 4 * MIB), (1, 4 * MIB), (0, 0), (1, 0), (2, 20 * MIB)], 20),
        ([(0, 8 * MIB), (1, 4 * MIB), (0, 0), (2, 11 * MIB)], 32),
    ],
    ids=["small", "merged", "fragmented"],
)
def test_the_simulated_allocator(events, reserved):
    assert reserved_bytes(events) == reserved * MIB


def test_what_is_not_known_is_none():
    analysis = analyze_graph(Graph([("x", "input", []), ("y", "matmul", ["x"])]))
    flops, memory = analysis.flops, analysis.memory
    assert (flops.total, flops.matmul, flops.intensity, flops.parallelism) == (None,) * 4
    assert (memory.peak, memory.total, memory.saved, memory.fragmentation) == (None,) * 4
    assert (analysis.parameters, analysis.time, analysis.data_flow.bytes_saved) == (None,) * 3
    assert (flops.uncounted, memory.unsized) == ({"matmul": 1}, ("x", "y"))


def test_an_empty_graph_works(tmp_path):
    analysis = analyze_graph(graph := Graph())
    assert (analysis.flops.total, analysis.memory.peak, analysis.statistics.diameter) == (0, 0, 0)
    assert (analysis.bottlenecks.critical_path, analysis.recommendations) == ((), ())
    assert json.loads(analysis.to_json())["statistics"]["nodes"] == 0
    assert "Nodes" in str(analysis)
    assert graph.to_dot().startswith("digraph")
    analysis.save_report(tmp_path / "page.html")


@pytest.mark.parametrize("part", list(vars(AnalysisConfig()))[:6])
def test_each_analysis_can_be_switched_off(part, tmp_path):
    graph = Graph([Node("x", "relu", shape=(2,), module="a")])
    analysis = analyze_graph(graph, AnalysisConfig(**{part: False}))
    assert [name for name, value in analysis.to_dict().items() if value is None] == [
        *("parameters", "time", part)
    ]
    assert "Nodes" in str(analysis)
    analysis.save_report(tmp_path / "page.html")


def test_a_deep_graph_needs_no_recursion():
    graph = Graph((x, "relu", [x - 1] * (x > 0), (2,)) for x in reversed(range(5000)))
    analysis = analyze_graph(graph)
    assert len(analysis.bottlenecks.critical_path) == analysis.statistics.diameter + 1 == 5000


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("a", "add", ["b"]), ("b", "add", ["c"]), ("c", "add", ["b"])], "cycle.*: 'b', 'c'$"),
        ([("a", "add", ["a"])], "cycle.*: 'a'$"),
        ([("a", "add", ["b"])], "unknown dependency: 'a' depends on 'b'"),
        ([("a", "add", []), ("a", "mul", [])], "repeat: 'a'"),
        ([("a", "add", "bc")], "node 'a': dependencies must be a list"),
        ([("a", "add", [], (-1,))], "node 'a': shape must be"),
        ([("a", "add", [], (1,), float("nan"))], "node 'a': time must be"),
        ([{"id": "a", "type": "add", "dtype": "real"}], "dtype must be"),
        ([{"id": "a", "type": "add", "size": 1}], "unknown field, 'size'"),
        ([{"id": "a"}], "has no type"),
        (["a"], "node 0 must be a Node"),
    ],
)
def test_a_bad_graph_is_refused(nodes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Graph(nodes)


@pytest.mark.parametrize("config", [{"memory": "no"}, {"time_threshold": -1}, {"flop": True}, 3])
def test_a_bad_config_is_refused(config):
    with pytest.raises((TypeError, ValueError), match=r"memory|time_threshold|flop|config"):
        analyze_graph(Graph(), config)


@pytest.mark.parametrize(
    ("given", "op", "kind"),
    [
        ("aten::mm", "mm", "matmul"),
        ("aten.add.Tensor", "add", "arithmetic"),
        ("relu_", "relu", "activation"),
        ("LeakyReLU", "leaky_relu", "activation"),
        ("MSELoss", "mse_loss", "loss"),
        ("MatMul", "matmul", "matmul"),
        ("Conv2D", "conv2d", "convolution"),
        ("control-flow", "control_flow", "control_flow"),
        ("My.Op", "My.Op", "custom"),
    ],
)
def test_an_operator_may_be_spelled_in_several_ways(given, op, kind):
    (node,) = Graph([("x", given, set())])
    assert (node.op, node.type) == (op, kind)


def test_output_nodes_say_what_is_wanted():
    nodes = [("w", "parameter", [], (4, 2)), ("x", "input", [], (8, 4))]
    nodes += [(name, "matmul", ["w", "x"], (8, 2)) for name in ("used", "unused")]
    graph = Graph([*nodes, ("y", "output", ["used"], (8, 2))])
    (dead,) = (x for x in analyze_graph(graph).opportunities if x.kind == "dead_result")
    assert (dead.nodes, dead.saving.flops) == (("unused",), 128)


def test_ids_must_differ_as_text_too():
    with pytest.raises(ValueError, match="repeat: 1, '1'"):
        Graph([(1, "add", []), ("1", "add", [])])
