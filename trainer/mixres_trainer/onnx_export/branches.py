"""Making a graph skip the work that it would throw away.

A Where that picks one of two whole tensors computes both. Here it becomes an If, and whatever only one side needs,
weights included, moves into that side. Nothing is copied, so the file holds each weight once.
"""

from collections.abc import Iterable, Sequence

import onnx
from onnx import NodeProto, TensorProto, helper


def choices(model: onnx.ModelProto) -> set[str]:
    """The outputs of the Where nodes that have one condition for two float tensors of one shape."""
    types = {each.name: each.type.tensor_type for each in model.graph.value_info}
    found = set()
    for node in model.graph.node:
        if node.op_type == "Where" and all(name in types and types[name].HasField("shape") for name in node.input):
            condition, first, second = (types[name] for name in node.input)
            if not condition.shape.dim and first == second and first.elem_type == TensorProto.FLOAT:
                found.add(node.output[0])
    return found


def make_branches(model: onnx.ModelProto, chosen: set[str]) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    nodes, weights = list(model.graph.node), list(model.graph.initializer)
    outputs = [each.name for each in graph.output]
    for choice in [node for node in nodes if node.output[0] in chosen]:
        at, sides = nodes.index(choice), {}
        others = nodes[:at] + nodes[at + 1 :]
        for side, name, rival in (("then", *choice.input[1:]), ("else", *choice.input[:0:-1])):
            shared = _needs(others, [*outputs, choice.input[0], rival])
            own = _needs(others, [name]) - shared
            own -= _needs(others, [each for node in others if not own & set(node.output) for each in _reads(node)])
            inside = [node for node in others if own & set(node.output)]
            output = helper.make_tensor_value_info(f"{choice.output[0]}_{side}", TensorProto.FLOAT, None)
            body = [*inside, helper.make_node("Identity", [name], [output.name])]
            held = [each for each in weights if each.name in own]
            sides[f"{side}_branch"] = helper.make_graph(body, output.name, [], [output], held)
            nodes = [node for node in nodes if not own & set(node.output)]
            weights = [each for each in weights if each.name not in own]
        nodes[nodes.index(choice)] = helper.make_node("If", choice.input[:1], choice.output, **sides)
    if chosen:
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(nodes)
        graph.initializer.extend(weights)
    return result


def _needs(nodes: Sequence[NodeProto], names: Iterable[str]) -> set[str]:
    """These values, and all that they are computed from."""
    needed = set(names)
    for node in reversed(nodes):
        if needed & set(node.output):
            needed |= {*node.output, *_reads(node)}
    return needed


def _reads(node: NodeProto) -> set[str]:
    inner = (name for each in node.attribute for held in each.g.node for name in _reads(held))
    return {*node.input, *inner} - {""}
