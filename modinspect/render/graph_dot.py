"""A graph for Graphviz, with a cluster for each module."""

from collections import defaultdict
from collections.abc import Iterator

from modinspect.names import parent
from modinspect.render import Display
from modinspect.render.graph_facts import operation, remarks
from modinspect.render.names import matcher, root_class
from modinspect.report.graph import Node
from modinspect.report.model import ModelReport, Report
from modinspect.text import printable, shape_text

_COLORS = {"placeholder": "#d7ecd9", "output": "#d7ecd9", "get_attr": "#eeeeee"}
_FORWARD, _BACKWARD, _LIFTED = "#dbe9f9", "#fde3cf", "#fff3b0"


def render(report: Report, display: Display) -> str:
    drawn = (model for model in report.models if model.nodes is not None)
    return "".join(f"{line}\n" for model in drawn for line in _graph(model, display))


def _graph(model: ModelReport, display: Display) -> Iterator[str]:
    root, matches = root_class(model), matcher(display.filter, root_class(model))
    nodes = {node.name: node for node in model.nodes or () if matches(node.fqn or "")}
    yield from (f"// {printable(line)}" for line in remarks(model))
    yield f"digraph {_quoted(root)} {{"
    # Without newrank, dot fails on some graphs that leave a cluster and come back.
    yield "  newrank=true;"
    yield '  graph [fontname="Helvetica", fontsize=11, labeljust=l, color="#999999"];'
    yield '  node [shape=box, style=filled, fontname="Helvetica", fontsize=10, color="#777777"];'
    yield '  edge [color="#777777", arrowsize=0.6];'
    # An edge from every gradient to the output would cross the page, and take dot minutes.
    returned = (name for node in nodes.values() if node.op == "output" for name in node.inputs)
    gradients = {name for name in returned if name in nodes and nodes[name].phase == "backward"}
    yield from _clusters(model, list(nodes.values()), gradients)
    for node in nodes.values():
        for name in node.inputs:
            if name in nodes and not (node.op == "output" and name in gradients):
                yield _edge(nodes[name], node)
    yield "}"


def _edge(source: Node, user: Node) -> str:
    """Backward flows up the page, which keeps it beside the forward of the same module."""
    if source.phase == "backward" and source.op != "get_attr":
        return f"  {_quoted(user.name)} -> {_quoted(source.name)} [dir=back];"
    return f"  {_quoted(source.name)} -> {_quoted(user.name)};"


def _clusters(model: ModelReport, nodes: list[Node], gradients: set[str]) -> Iterator[str]:
    types = {module.fqn: module.type for module in model.modules}
    members: defaultdict[str, list[Node]] = defaultdict(list)
    inside: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes:
        members[fqn := node.fqn or ""].append(node)
        while fqn and fqn not in inside[parent(fqn)]:
            inside[parent(fqn)][fqn] = None
            fqn = parent(fqn)

    def cluster(fqn: str, indent: str) -> Iterator[str]:
        yield from (indent + _node(node, node.name in gradients) for node in members[fqn])
        for child in inside[fqn]:
            yield f"{indent}subgraph {_quoted('cluster_' + child)} {{"
            title = f"{child} ({types[child]})" if child in types else child
            yield f"{indent}  label={_label(title)};"
            yield from cluster(child, indent + "  ")
            yield indent + "}"

    return cluster("", "  ")


def _node(node: Node, gradient: bool) -> str:
    title = node.name if node.op == "placeholder" else operation(node)
    color = _COLORS.get(node.op) or (_BACKWARD if node.phase == "backward" else _FORWARD)
    if node.op == "get_attr" and node.target.startswith(("_param_constant", "_tensor_constant")):
        color = _LIFTED
    label = _label(title, *(shape_text(value.shape) for value in node.outputs[:1]))
    return (
        f'{_quoted(node.name)} [label={label}, fillcolor="{color}"{", peripheries=2" * gradient}];'
    )


def _quoted(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _label(*lines: str) -> str:
    """Graphviz reads entities such as `&lt;` even in a plain label."""
    return '"' + "\\n".join(_quoted(line.replace("&", "&amp;"))[1:-1] for line in lines) + '"'
