"""Operations without weights that keep channels apart, or reduce over them."""

from collections.abc import Iterable, Sequence
from typing import Any

from supernet.recording import Value
from supernet.rules.operation import Operation, rule_for


def broadcast(op: Operation, values: Sequence[Value], dims: Iterable[int]) -> None:
    """Match `values` along the negative `dims`, where they are not broadcast from length 1."""
    for dim in dims:
        size = op.output.shape[dim]
        present = [value for value in values if value.ndim >= -dim and value.shape[dim] == size]
        op.write(op.output, dim, op.match((value, dim) for value in present))


def carry_all_but(op: Operation, excluded: Iterable[int]) -> None:
    source = op.inputs[0]
    for dim in set(range(source.ndim)) - {dim % source.ndim for dim in excluded}:
        op.carry(source, dim)


def as_dims(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    """torch's `dim` argument as non-negative dimensions. None means all."""
    if isinstance(dims, int) and not isinstance(dims, bool):
        dims = [dims]
    if not isinstance(dims, Sequence) or not dims or not ndim:
        return list(range(ndim))
    return [dim % ndim for dim in dims]


@rule_for(
    "add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv divide truediv "
    "rtruediv itruediv true_divide pow rpow ipow neg negative abs sign square sqrt rsqrt "
    "reciprocal exp expm1 log log1p log2 sin cos erf floor ceil round trunc clamp clamp_min "
    "clamp_max clip maximum minimum lerp addcmul addcdiv where masked_fill nan_to_num "
    "eq ne lt le gt ge and or invert logical_and logical_or logical_not isnan isfinite "
    "relu relu6 leaky_relu rrelu elu selu celu gelu silu mish sigmoid log_sigmoid tanh hardtanh "
    "hardsigmoid hardswish hardshrink softshrink tanhshrink softplus softsign threshold "
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
    "clone copy contiguous detach data requires_grad float double half bfloat16 bool long int "
    "type cpu cuda zeros_like ones_like full_like empty_like rand_like randn_like "
    "bernoulli uniform normal fill zero expand_as"
)
def elementwise(op: Operation) -> None:
    broadcast(op, op.inputs, range(-op.output.ndim, 0))


@rule_for("new_tensor")
def borrows_dtype(op: Operation) -> None:
    _ignore(op, op.inputs[:1])


def _given_sizes(op: Operation, first: int) -> Sequence[Any]:
    sizes = op.arg(first, "size", ())
    sizes = sizes if isinstance(sizes, Sequence) else op.call.args[first:]
    return sizes if len(sizes) == op.output.ndim else ()


@rule_for("empty zeros ones full rand randn new_empty new_zeros new_ones new_full")
def constant(op: Operation) -> None:
    is_method = op.call.target.startswith("new")
    _ignore(op, op.inputs[:is_method])
    for dim, size in enumerate(_given_sizes(op, is_method)):
        op.create(dim, size)


@rule_for("eye")
def identity_matrix(op: Operation) -> None:
    for dim in (0, 1):
        op.create(dim, op.arg(dim, "nm"[dim], op.arg(0, "n")), any_attribute=False)


@rule_for("expand broadcast_to")
def expand(op: Operation) -> None:
    elementwise(op)
    source = op.inputs[0]
    lengths = (1,) * (op.output.ndim - source.ndim) + source.shape
    for dim, size in enumerate(_given_sizes(op, 1)):
        if lengths[dim] == 1:
            # A number of repeats, such as the queries for each key, is no width of its own.
            op.create(dim, size, any_attribute=False)
        else:
            op.sized_by(size, op.output.channels.get(dim))


@rule_for("to type_as")
def cast(op: Operation) -> None:
    carry_all_but(op, [])
    _ignore(op, op.inputs[1:2])


def _ignore(op: Operation, values: Sequence[Value]) -> None:
    for value in values:
        for dim in range(value.ndim):
            op.read(value, dim)


def _spatial(count: int) -> None:
    kinds = ("avg_pool", "max_pool", "lp_pool", "adaptive_avg_pool", "adaptive_max_pool")
    names = " ".join(f"{kind}{count}d {kind}{count}d_with_indices" for kind in kinds)
    rule_for(names)(lambda op: carry_all_but(op, range(-count, 0)))


for _count in (1, 2, 3):
    _spatial(_count)


@rule_for("interpolate grid_sample torchvision::roi_align torchvision::roi_pool")
def resample(op: Operation) -> None:
    op.carry(op.inputs[0], 1)


@rule_for("roll")
def roll(op: Operation) -> None:
    carry_all_but(op, as_dims(op.arg(2, "dims"), op.output.ndim))


@rule_for("flip cumsum cumprod")
def along_dims(op: Operation) -> None:
    dims = op.call.args[1:] if len(op.call.args) > 2 else op.arg(1, "dim", op.arg(1, "dims"))
    carry_all_but(op, as_dims(dims, op.output.ndim))


@rule_for("softmax log_softmax softmin normalize")
def normalise(op: Operation) -> None:
    dims = op.arg(2, "dim", 1) if op.call.target == "normalize" else op.arg(1, "dim")
    carry_all_but(op, [])
    for dim in as_dims(dims, op.output.ndim):
        op.mix(op.inputs[0], dim)


@rule_for(
    "mean sum amax amin max min var std var_mean std_mean logsumexp "
    "norm linalg_norm linalg_vector_norm"
)
def reduce(op: Operation) -> None:
    if len(op.inputs) == 2:  # max(a, b)
        return elementwise(op)
    source = op.inputs[0]
    reduced = as_dims(op.arg(2 if "norm" in op.call.target else 1, "dim"), source.ndim)
    kept = [dim for dim in range(source.ndim) if dim not in reduced]
    for dim in reduced:
        op.mix(source, dim)
    for position, dim in enumerate(kept):
        op.carry(source, dim, dim if op.output.ndim == source.ndim else position)
