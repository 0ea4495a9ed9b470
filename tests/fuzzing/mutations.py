"""Small random changes to a model and its feed, made in place."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [0, 1, -1, 2, -2, 3, 4, -5, 8, 33, 2**31, -(2**31) - 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, np.inf, np.nan]
TYPES = [1, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 16, 17, 21, 22, 23]
OPERATORS = """Add Mul Div Pow Max Relu MatMul Gemm Conv ConvTranspose MatMulInteger MaxPool
    AveragePool Softmax Transpose Reshape Expand Gather Concat Squeeze Unsqueeze ReduceMean Where
    QuantizeLinear DequantizeLinear"""


def changed_array(array, chance):
    """With another type, rank, size or value."""
    shape = list(array.shape)
    match chance.randrange(6):
        case 0 if array.dtype != object:
            wide = array.real.astype(np.float64)
            return wide.astype(helper.tensor_dtype_to_np_dtype(chance.choice(TYPES)))
        case 1:
            shape.insert(chance.randint(0, len(shape)), chance.choice([1, 1, 2]))
        case 2 if shape:
            del shape[chance.randrange(len(shape))]
        case 3 if array.size and array.dtype != object:
            array, value = array.copy(), chance.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)
            array.flat[chance.randrange(array.size)] = np.array(value).astype(array.dtype)
            return array
        case _ if shape:
            axis = chance.randrange(len(shape))
            shape[axis] = chance.choice([0, 1, 1, 2, shape[axis] + 1, shape[axis] * 2, shape[axis] // 2])
    return np.resize(array, shape) if array.size else array


def change_weight(model, feed, chance):
    if model.graph.initializer:
        weight = chance.choice(model.graph.initializer)
        array = changed_array(numpy_helper.to_array(weight), chance)
        weight.CopyFrom(numpy_helper.from_array(array, weight.name))


def change_input(model, feed, chance):
    """Its declaration follows, with sizes that are fixed or open."""
    if inputs := [x for x in model.graph.input if isinstance(feed.get(x.name), np.ndarray)]:
        x = chance.choice(inputs)
        array = feed[x.name] = changed_array(feed[x.name], chance)
        shape = chance.choice([array.shape, [None] * array.ndim, [None] * array.ndim, None])
        x.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape))


def open_shapes(model, feed, chance):
    """Leaves to the run what inference would have refused."""
    for x in model.graph.input:
        for size in x.type.tensor_type.shape.dim:
            size.Clear()


def freeze_input(model, feed, chance):
    if inputs := [x for x in model.graph.input if isinstance(feed.get(x.name), np.ndarray)]:
        x = chance.choice(inputs)
        model.graph.initializer.append(numpy_helper.from_array(feed.pop(x.name), x.name))
        model.graph.input.remove(x)


def change_attribute(model, feed, chance):
    node = chance.choice(model.graph.node)
    if not node.attribute:
        return add_attribute(model, feed, chance)
    attribute = chance.choice(node.attribute)
    if chance.random() < 0.15:
        node.attribute.remove(attribute)
    elif attribute.ints and chance.random() < 0.7:
        attribute.ints[chance.randrange(len(attribute.ints))] = chance.choice(INTEGERS)
    else:
        kind = attribute.type if chance.random() < 0.9 else chance.choice([1, 2, 3, 7])
        attribute.CopyFrom(_attribute(attribute.name, kind, chance))
    return None


def add_attribute(model, feed, chance):
    node = chance.choice(model.graph.node)
    if onnx.defs.has(node.op_type, node.domain):
        known = onnx.defs.get_schema(node.op_type, domain=node.domain).attributes
        if absent := sorted(known.keys() - {attribute.name for attribute in node.attribute}):
            name = chance.choice(absent)
            node.attribute.append(_attribute(name, int(known[name].type), chance))


def _attribute(name, kind, chance):
    if kind == AttributeProto.INTS:
        values = chance.choices(INTEGERS[: chance.choice([2, 6, 15])], k=chance.randrange(5))
        return helper.make_attribute(name, values, attr_type=kind)
    options = {AttributeProto.FLOAT: FLOATS, AttributeProto.STRING: ["", "VALID", "SAME_LOWER", "tanh"]}
    return helper.make_attribute(name, chance.choice(options.get(kind, INTEGERS + TYPES[:8])))


def change_node(model, feed, chance):
    """Its operator, or what it reads or writes."""
    node = chance.choice(model.graph.node)
    names = ["", *(name for other in model.graph.node for name in other.input)]
    match chance.randrange(8):
        case 0:
            node.op_type = chance.choice(OPERATORS.split())
        case 1:
            node.input.append(chance.choice(names))
        case 2:
            del node.input[-1:]
        case 3:
            node.output.insert(chance.randint(0, len(node.output)), chance.choice(["", "extra"]))
        case 4:
            model.graph.output.add(name=chance.choice(names))
        case _ if node.input:
            node.input[chance.randrange(len(node.input))] = chance.choice(names)


CHANGES = [change_weight, change_input, change_attribute] * 2
CHANGES += [open_shapes, freeze_input, add_attribute, change_node]


def mutate(model, feed, chance):
    with np.errstate(all="ignore"):
        for change in chance.choices(CHANGES, k=chance.choice([1, 1, 2, 3])):
            change(model, feed, chance)


def damaged(data, chance):
    """With a byte or a few changed, dropped or added, or cut short."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, byte = chance.randrange(len(data)), chance.choice([0, 1, 2, 3, 8, 255, chance.randrange(256)])
        data[at : at + chance.choice([1] * 12 + [0, 2, len(data)])] = [byte]
    return bytes(data)
