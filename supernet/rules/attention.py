"""Attention as one call. Heads go whole, and queries go with the key that they share."""

import numpy as np

from supernet.recording import Value
from supernet.rules.layers import every_dim
from supernet.rules.operation import Operation, rule_for
from supernet.rules.pointwise import broadcast


@rule_for("scaled_dot_product_attention")
def scaled_dot_product_attention(op: Operation) -> None:
    query, key, value = op.arg(0, "query"), op.arg(1, "key"), op.arg(2, "value")
    masks, output = [mask] if (mask := op.arg(3, "attn_mask")) else [], op.output
    batch_dims = list(range(-output.ndim, -2))
    if op.arg(7, "enable_gqa") and key.shape[-3] != query.shape[-3]:
        broadcast(op, [query, *masks], [batch_dims.pop()])
        for shared in (key, value):
            ids, repeats = op.read(shared, -3), query.shape[-3] // shared.shape[-3]
            op.tie_ids(op.read(query, -3), None if ids is None else np.repeat(ids, repeats))
    broadcast(op, [query, key, value, *masks], batch_dims)
    if op.arg(6, "scale") is None:
        op.freeze(op.read(query, -1), "scales by the number of these channels")
    op.tie(query, -1, key, -1)
    op.mix(query, -1)
    op.carry(value, -1)
    for features in (query, value):
        op.multiply_adds(*every_dim(output)[:-1], key.shape[-2], (features, -1))
    heads = [output.channels.get(dim) for dim in range(output.ndim - 2)]
    op.attend(heads, [every_dim(each)[-1] for each in (query, key, value)], [key, value])


@rule_for("multi_head_attention_forward")
def multi_head_attention(op: Operation) -> None:
    """torch has one `embed_dim` for the queries, all heads and the output, so all are one group."""
    query, key, value, _, count, fused, bias, bias_k, bias_v, adds_zero = op.call.args[:10]
    out_weight, out_bias = op.call.args[11:13]
    options, output = op.call.kwargs, op.output
    mask, ids = options.get("attn_mask"), op.read(out_weight, 0)
    if ids is None or options.get("static_k") or options.get("static_v"):
        op.freeze(ids, "is given its keys or values ready-made")
        return
    if mask and mask.ndim == 3:
        op.freeze(ids, "is given a mask for each head")
    heads = op.tie_rows(ids.reshape(count, -1).T)
    op.write(output, -1, ids)
    op.tie(query, -1, output, -1)
    op.tie(out_weight, 1, output, -1)
    is_separate = options.get("use_separate_proj_weight")
    weights = [options[f"{part}_proj_weight"] if is_separate else fused for part in "qkv"]
    for source, weight in zip((query, key, value), weights, strict=True):
        op.tie(source, -1, weight, 1)
        op.multiply_adds(*every_dim(source), (output, -1))
    for each in filter(None, [*weights, bias, out_bias]):
        op.tie_ids(np.tile(ids, each.shape[0] // len(ids)), op.read(each, 0))
    for each in filter(None, [bias_k, bias_v]):
        op.tie(each, -1, output, -1)
    for scores in op.outputs[1:]:
        if scores.ndim > output.ndim:
            op.write(scores, -3, heads)

    op.bind("num_heads", Value((count,), channels={0: heads}), 0)
    for name, sized in (("embed_dim", query), ("kdim", key), ("vdim", value)):
        op.bind(name, sized, -1)
    for name in ("in_features", "out_features"):
        op.bind(name, output, -1)
    op.produce(weights[0], -1)
    op.produce(out_weight, -1)
    keys = key.shape[0] + bool(bias_k) + adds_zero
    op.multiply_adds(*every_dim(output), 2 * keys)
    op.multiply_adds(*every_dim(output), (output, -1))
    op.attend([heads], [], [])
