"""Operations with weights: products and normalisations."""

from string import ascii_letters

import numpy as np

from supernet.recording import Value
from supernet.rules.operation import Operation, rule_for
from supernet.rules.pointwise import broadcast, carry_all_but


def every_dim(value: Value) -> list[tuple[Value, int]]:
    return [(value, dim) for dim in range(value.ndim)]


@rule_for("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(op: Operation) -> None:
    source, weight, bias = op.arg(0, "input"), op.arg(1, "weight"), op.arg(2, "bias")
    groups, transposed = op.arg(6, "groups", 1), "transpose" in op.call.target
    dim = 1 - weight.ndim
    # The weight's first dimension spans all groups of one side, its second one group of the other.
    if groups > 1 and groups == source.shape[dim]:
        inputs, multiplier = op.read(source, dim), op.output.shape[dim] // groups
        outputs = None if inputs is None else np.repeat(inputs, multiplier)
        op.tie_ids(inputs if transposed else outputs, op.read(weight, 0))
        op.bind("groups", source, dim)
    elif transposed:
        op.tie_slices(weight, 0, groups)
        op.tie(source, dim, weight, 0)
        one_group = op.read(weight, 1)
        outputs = None if one_group is None else np.tile(one_group, groups)
    else:
        if groups == 1:
            op.tie(source, dim, weight, 1)
        else:
            op.tie_ids(op.tie_slices(source, dim, groups), op.read(weight, 1))
        op.tie_slices(weight, 0, groups)
        outputs = op.read(weight, 0)
    op.write(op.output, dim, outputs)
    if source.ndim == weight.ndim:
        op.carry(source, 0)
    if bias is not None:
        op.tie(op.output, dim, bias, 0)
    op.bind("in_channels", source, dim)
    op.bind("out_channels", op.output, dim)
    op.produce(weight, dim)
    op.multiply_adds(*every_dim(source if transposed else op.output), *every_dim(weight)[1:])


@rule_for("linear")
def linear(op: Operation) -> None:
    source, weight, bias = op.arg(0, "input"), op.arg(1, "weight"), op.arg(2, "bias")
    if weight.ndim != 2:
        return
    carry_all_but(op, [-1])
    op.tie(source, -1, weight, 1)
    op.carry(weight, 0, -1)
    if bias is not None:
        op.tie(op.output, -1, bias, 0)
    op.bind("in_features", source, -1)
    op.bind("out_features", op.output, -1)
    op.produce(weight, -1)
    op.multiply_adds(*every_dim(op.output), (weight, 1))


@rule_for("matmul mm bmm")
def matrix_product(op: Operation) -> None:
    _multiply(op, *op.inputs[:2])


@rule_for("addmm baddbmm")
def biased_product(op: Operation) -> None:
    bias, left, right = op.inputs[:3]
    _multiply(op, left, right)
    for dim in range(-bias.ndim, 0):
        if bias.shape[dim] > 1:
            op.tie(op.output, dim, bias, dim)
    for names, dim in (("in_features nx", -2), ("out_features nf", -1)):
        for name in names.split() if right.name else ():
            op.bind(name, right, dim)


def _multiply(op: Operation, left: Value, right: Value) -> None:
    if min(left.ndim, right.ndim) < 2:
        return
    broadcast(op, [left, right], range(-op.output.ndim, -2))
    op.carry(left, -2)
    op.carry(right, -1)
    op.tie(left, -1, right, -2)
    if left.from_input and right.from_input:
        op.mix(left, -1)
        heads = [op.output.channels.get(dim) for dim in range(op.output.ndim - 2)]
        within = [each for value in (left, right) for each in every_dim(value)[-2:]]
        op.attend(heads, within, [right])
    elif left.from_input:
        op.produce(right, -1)
    elif right.from_input:
        op.produce(left, -2)
    op.multiply_adds(*every_dim(op.output), (left, -1))


@rule_for("einsum")
def einsum(op: Operation) -> None:
    equation = op.call.args[0]
    if not isinstance(equation, str) or "->" not in equation or len(op.inputs) != 2:
        return
    spare = "".join(letter for letter in ascii_letters if letter not in equation)

    def spelt_out(letters: str, value: Value) -> str:
        return letters.replace("...", spare[len(spare) - (value.ndim - len(letters) + 3) :])

    operands, result = equation.replace(" ", "").split("->")
    result = spelt_out(result, op.output)
    places: dict[str, list[tuple[Value, int]]] = {}
    for letters, value in zip(operands.split(","), op.inputs, strict=True):
        for dim, letter in enumerate(spelt_out(letters, value)):
            if value.shape[dim] > 1:
                places.setdefault(letter, []).append((value, dim))
    for letter, dims in places.items():
        ids = op.match(dims)
        if letter not in result:
            op.mix(*dims[0])
            continue
        op.write(op.output, result.index(letter), ids)
        if len(dims) == 1 and dims[0][0].name:
            op.produce(dims[0][0], result.index(letter))
    if set(places) - set(result):
        op.multiply_adds(*(dims[0] for dims in places.values()))
        if all(value.from_input for value in op.inputs):
            shared = [letter for letter in result if len(places.get(letter, ())) == 2]
            heads = [op.output.channels.get(result.index(letter)) for letter in shared]
            within = [each for key, dims in places.items() if key not in shared for each in dims]
            op.attend(heads, within, op.inputs[1:])


@rule_for("torchvision::deform_conv2d")
def deformable_convolution(op: Operation) -> None:
    source, weight, bias = op.arg(0, "input"), op.arg(1, "weight"), op.arg(4, "bias")
    groups, offset_groups = op.arg(11, "groups"), op.arg(12, "offset_groups")
    if groups == 1:
        op.tie_slices(source, 1, offset_groups)
        op.tie(source, 1, weight, 1)
        op.carry(weight, 0, 1)
        op.tie(op.output, 1, bias, 0)
        op.bind("in_channels", source, 1)
        op.bind("out_channels", op.output, 1)
    op.produce(weight, 1)
    op.multiply_adds(*every_dim(op.output), *every_dim(weight)[1:], unseen=True)


@rule_for("grouped_mm transformers::grouped_mm_fallback")
def routed_product(op: Operation) -> None:
    """Each row meets the matrix of one expert. It is counted, and its widths stay."""
    rows, experts = op.inputs[:2]
    if experts.ndim == 3:
        op.multiply_adds(*every_dim(op.output), (rows, -1), unseen=True)


@rule_for("lstm gru rnn_tanh rnn_relu")
def recurrence(op: Operation) -> None:
    """Only the inputs can change, which the first layer of each direction reads."""
    source, is_packed = op.inputs[0], not isinstance(op.arg(3, "has_biases"), bool)
    weights, layers = op.call.args[2 + is_packed], op.call.args[4 + is_packed]
    directions = 1 + op.call.args[7 + is_packed]
    each = len(weights) // (layers * directions)
    for weight in weights[: each * directions : each]:
        op.tie(source, -1, weight, 1)
        op.multiply_adds(*every_dim(source), weight.shape[0])
    op.bind("input_size", source, -1)


@rule_for("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def recurrent_cell(op: Operation) -> None:
    source, weight = op.inputs[0], op.arg(2, "w_ih")
    op.tie(source, -1, weight, 1)
    op.multiply_adds(*every_dim(source), weight.shape[0])
    op.bind("input_size", source, -1)


@rule_for("weight_norm")
def weight_norm(op: Operation) -> None:
    broadcast(op, op.inputs, range(-op.output.ndim, 0))
    # Also along the norms' own dimension, since a zeroed row has no direction.
    for dim in range(op.output.ndim):
        op.mix(op.inputs[0], dim)


@rule_for("embedding")
def embedding(op: Operation) -> None:
    weight = next(value for value in op.inputs[::-1] if value.ndim == 2)
    op.carry(weight, 1, -1)
    op.bind("embedding_dim", weight, 1)
    op.produce(weight, -1)


def per_channel(op: Operation) -> None:
    """Dimension 1 passes through, and every other input has one entry for each channel, or one."""
    source = op.inputs[0]
    carry_all_but(op, [])
    for weight in op.inputs[1:]:
        if weight.shape == source.shape[1:2]:
            op.tie(source, 1, weight, 0)


@rule_for("prelu")
def prelu(op: Operation) -> None:
    per_channel(op)
    if op.inputs[1].ndim:
        op.bind("num_parameters", op.inputs[1], 0)


@rule_for("batch_norm instance_norm")
def batch_norm(op: Operation) -> None:
    source = op.inputs[0]
    per_channel(op)
    op.bind("num_features", source, 1)
    for dim in (0, *range(2, source.ndim)):
        op.mix(source, dim)


@rule_for("group_norm")
def group_norm(op: Operation) -> None:
    source, groups = op.inputs[0], op.arg(1, "num_groups")
    per_channel(op)
    op.bind("num_channels", source, 1)
    if groups == source.shape[1]:
        op.bind("num_groups", source, 1)
    else:
        op.tie_slices(source, 1, groups)
        op.mix(source, 1)
    for dim in range(2, source.ndim):
        op.mix(source, dim)


@rule_for("layer_norm rms_norm")
def layer_norm(op: Operation) -> None:
    source, shape = op.inputs[0], op.arg(1, "normalized_shape")
    broadcast(op, op.inputs, range(-source.ndim, 0))
    for dim in range(-(1 if isinstance(shape, int) else len(shape)), 0):
        op.mix(source, dim)
        op.bind("normalized_shape", source, dim, index=dim)
        op.sized_by(shape if isinstance(shape, int) else shape[dim], op.read(source, dim))
