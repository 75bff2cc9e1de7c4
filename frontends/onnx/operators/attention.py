"""ONNX's Attention, and the steps that all kinds of attention share.

Inside this module a tensor is [batch, head, token, feature].
"""

from math import sqrt

import numpy as np
from xdsl.ir import SSAValue

from ....algebra.sizes import Size, dims_in, fixed, greatest
from ....dialects.common.tensors import dtype_of, is_open, rank_of, sizes_of
from ....dialects.graph import SoftmaxOp, splat_value
from ..context import Context, check
from ..idioms import combine, positions, unsqueeze
from ..protos import dtype_from_onnx
from ..registry import operator

HEAD_AXIS, TOKEN_AXIS, FEATURE_AXIS = 1, 2, 3
KEY_AXIS = 3
"""The keys' axis in the scores, which are [batch, head, query, key]."""


def split_heads(g: Context, x: SSAValue, heads: int | None) -> SSAValue:
    """Rearrange [batch, token, head * feature] to [batch, head, token, feature], unless it has that form already."""
    if rank_of(x) == 4:
        return x
    check(rank_of(x) == 3 and heads, "an input must have 4 axes, or 3 and a number of heads")
    assert heads
    batch, tokens, features = sizes_of(x)
    check(fixed(features) % heads == 0, f"{features} features do not make {heads} heads")
    by_token = g.reshape(x, (batch, tokens, heads, features // heads))
    return g.transpose(by_token, [0, 2, 1, 3])  # [batch, head, token, feature]


def join_heads(g: Context, x: SSAValue) -> SSAValue:
    """The inverse of `split_heads`."""
    batch, heads, tokens, features = sizes_of(x)
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * features))


def grouped_matmul(g: Context, x: SSAValue, shared: SSAValue) -> SSAValue:
    """`x @ shared`, where each head of `shared` serves a group of the heads of `x`."""
    batch, heads, queries, depth = sizes_of(x)
    _, groups, _, columns = sizes_of(shared)
    check(fixed(groups) and fixed(heads) % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    if is_open(shared) and groups != heads:
        # An open number of queries does not run on from one head to the next, so the group gets an axis of its own.
        grouped = g.reshape(x, (batch, groups, heads // groups, queries, depth))
        product = g.matmul(grouped, unsqueeze(g, shared, [2]))
        return g.reshape(product, (sizes_of(product)[0], heads, queries, columns))
    # The heads of a group count as one long sequence of queries.
    rows = g.reshape(x, (batch, groups, heads // groups * queries, depth))
    product = g.matmul(rows, shared)
    return g.reshape(product, (sizes_of(product)[0], heads, queries, columns))


def scaled_scores(g: Context, query: SSAValue, key: SSAValue, scale: float | None) -> SSAValue:
    """The dot product of each query with each key, times `scale`, which by default is 1 / sqrt(features)."""
    if scale is None:
        scale = 1 / sqrt(fixed(sizes_of(query)[FEATURE_AXIS]))
    columns = g.transpose(key, [0, 1, 3, 2])  # [batch, head, feature, token]
    if dtype_of(query) == np.float16:  # scaled first, lest the product overflow
        return grouped_matmul(g, g.apply("mul", query, sqrt(scale)), g.apply("mul", columns, sqrt(scale)))
    return g.apply("mul", grouped_matmul(g, query, columns), scale)


def soft_capped(g: Context, scores: SSAValue, cap: float) -> SSAValue:
    """The scores squeezed smoothly into -cap to cap. A cap of 0 is none."""
    if cap <= 0:
        return scores
    return g.apply("mul", g.apply("tanh", g.apply("div", scores, cap)), cap)


def _visibility(
    g: Context, queries: Size, keys: Size, past: Size, lengths: SSAValue | None, left: int, right: int
) -> list[SSAValue]:
    """The conditions for a query to see a key: the key is not padding, and lies in the query's window.

    The window reaches `left` keys back and `right` keys ahead; a negative reach has no limit.
    """
    key, first_query = g.iota(keys), g.operand(past, np.int64)
    conditions: list[SSAValue] = []
    if lengths is not None:
        lengths = g.reshape(lengths, (*sizes_of(lengths), 1, 1, 1))
        first_query = g.apply("sub", lengths, queries)
        conditions.append(g.apply("less", key, lengths))
    query = g.apply("add", first_query, positions(g, (queries, 1), 0))
    longest = greatest(keys + queries)
    if left >= 0:
        conditions.append(g.apply("less_equal", g.apply("sub", query, min(left, longest)), key))
    if right >= 0:
        conditions.append(g.apply("less_equal", key, g.apply("add", query, min(right, longest))))
    return conditions


def _mask_of_all_keys(g: Context, mask: SSAValue, keys: Size) -> SSAValue:
    """A mask that is too short hides the remaining keys. Up to opset 23, one of length 1 broadcasts instead."""
    if rank_of(mask) == 0:
        return mask
    *outer, length = sizes_of(mask)
    if dims_in([length, keys]) and length != 1:
        return mask  # It then has to be as long as the keys.
    if length >= keys or (length <= 1 and g.opset <= 23):
        return mask
    hidden = False if dtype_of(mask).kind == "b" else -np.inf
    return g.pad(mask, [0] * rank_of(mask), [0] * len(outer) + [fixed(keys - length)], hidden)


def _zero_blind_rows(g: Context, weights: SSAValue, bias: SSAValue) -> SSAValue:
    """A query that sees no key gets weights of 0, where softmax gives NaN."""
    if rank_of(bias) == 0:
        return weights
    is_blind = g.apply("equal", g.reduce(bias, "max", [rank_of(bias) - 1]), -np.inf)
    if splat_value(is_blind) == 0:
        return weights
    return g.apply("select", is_blind, 0, weights)


@operator("Attention")
def attention(
    g: Context,
    query: SSAValue,
    key: SSAValue,
    value: SSAValue,
    mask: SSAValue | None = None,
    past_key: SSAValue | None = None,
    past_value: SSAValue | None = None,
    lengths: SSAValue | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[SSAValue, ...]:
    """The result, the keys and values with their past, and the scores after the step that the mode names."""
    check(0 <= qk_matmul_output_mode <= 3, f"qk_matmul_output_mode {qk_matmul_output_mode} is unknown")
    check((past_key is None) == (past_value is None), "past_key and past_value go together")
    has_joined_heads, dtype = rank_of(query) == 3, dtype_of(query)
    query = split_heads(g, query, q_num_heads)
    key, value = (split_heads(g, x, kv_num_heads) for x in (key, value))
    past = 0
    if past_key is not None and past_value is not None:
        past = sizes_of(past_key)[TOKEN_AXIS]
        key, value = g.concat([past_key, key], TOKEN_AXIS), g.concat([past_value, value], TOKEN_AXIS)
    queries, keys = sizes_of(query)[TOKEN_AXIS], sizes_of(key)[TOKEN_AXIS]

    scores = scaled_scores(g, query, key, scale)
    capped = soft_capped(g, scores, softcap)

    bias = None
    conditions = _visibility(g, queries, keys, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None and dtype_of(mask).kind == "b":
        conditions.append(_mask_of_all_keys(g, mask, keys))
    elif mask is not None:
        bias = _mask_of_all_keys(g, g.cast(mask, dtype), keys)
    if conditions:
        bias = g.apply("select", combine(g, "and", conditions), bias or g.constant(0, dtype), -np.inf)
    biased = capped if bias is None else g.apply("add", capped, bias)

    precision = dtype if softmax_precision is None else dtype_from_onnx(softmax_precision)
    weights = g.cast(g.add(SoftmaxOp(g.cast(biased, precision), KEY_AXIS)), dtype)
    if bias is not None:
        weights = _zero_blind_rows(g, weights, bias)

    y = grouped_matmul(g, weights, g.cast(value, dtype))
    if has_joined_heads:
        y = join_heads(g, y)
    steps = (scores, capped, biased, weights)
    return y, key, value, steps[qk_matmul_output_mode]
