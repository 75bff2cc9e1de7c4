"""com.microsoft's GroupQueryAttention: the causal attention of language models, with their cache of keys and values.

The shapes do not tell how much of the cache is in use. Each sequence of the batch has a length of its own, which is
known only at run time, and the new tokens are its last. Where the whole past is known to be in use, as it is in
state, the cache is a concatenation, and its sizes may be open.
"""

import numpy as np
from onnx import ValueInfoProto, helper
from xdsl.ir import SSAValue

from ....algebra.conditions import UNPADDED
from ....algebra.sizes import Size, dims_in, fixed, greatest
from ....dialects.common.tensors import dtype_of, is_open, rank_of, shape_of, size_of, sizes_of
from ....dialects.graph import SetSizeOp, SoftmaxOp, constant_value
from ....errors import ModelError
from ..context import Context, check
from ..idioms import along, positions, split, widen
from ..registry import MICROSOFT, operator
from ..shape_arithmetic import sizes_in
from .attention import (
    HEAD_AXIS,
    KEY_AXIS,
    TOKEN_AXIS,
    grouped_matmul,
    join_heads,
    scaled_scores,
    soft_capped,
    split_heads,
)
from .rotary import rotary_embedding, token_positions


def _heads(
    g: Context, query: SSAValue, key: SSAValue | None, value: SSAValue | None, heads: int, key_heads: int
) -> list[SSAValue]:
    """The query, key and value as [batch, head, token, feature]. The query alone may hold all three."""
    check(rank_of(query) == 3, f"the query must have 3 axes, but has shape {sizes_of(query)}")
    if key is None or value is None:
        check(key is None and value is None, "key and value go together")
        packed = split_heads(g, query, heads + 2 * key_heads)
        return split(g, packed, (heads, key_heads, key_heads), HEAD_AXIS)
    check(sizes_of(key)[:2] == sizes_of(query)[:2], "the key must have as many tokens as the query")
    return [split_heads(g, query, heads), split_heads(g, key, key_heads), split_heads(g, value, key_heads)]


def _per_sequence(g: Context, counts: SSAValue, batch: int) -> SSAValue:
    """A count for each sequence, as [batch, 1, 1, 1]."""
    check(size_of(counts) == batch, f"it needs a length for each of {batch} sequences, not {shape_of(counts)}")
    return g.reshape(g.cast(counts, np.int32), (batch, 1, 1, 1))


def _given_positions(g: Context, position_ids: SSAValue, tokens: Size, longest: SSAValue) -> SSAValue:
    """The tokens' positions, as [batch, token].

    In a first prompt, where every token is new, all sequences count on from the first id.
    """
    first_id = g.slice(position_ids, [range(1)] * rank_of(position_ids))
    is_first_prompt = g.apply("equal", g.reshape(longest, ()), tokens)
    counted, given = token_positions(g, first_id, tokens), token_positions(g, position_ids, tokens)
    return g.apply("select", is_first_prompt, counted, given)


def _can_grow(g: Context, past: SSAValue | None) -> bool:
    """Whether a cache is state, and of open length."""
    return past is not None and past in g.session.state and is_open(past)


def _uses_all(g: Context, past: SSAValue | None, last_positions: SSAValue, total: Size) -> bool:
    """Whether each sequence has `total` tokens. With a past that is state it must, or the run stops."""
    if (known := sizes_in(last_positions)) is not None and dims_in(known.flat):
        return all(position + 1 == total for position in known.flat)
    if not _can_grow(g, past):
        return False
    dims = g.session.dims
    if last_positions not in dims.counts:
        g.require_own_block()
        excess = g.apply("abs", g.apply("sub", g.cast(last_positions, np.int64), total - 1))
        shortfall = g.apply("neg", g.reshape(g.reduce(excess, "max", range(rank_of(excess))), ()))
        g.insert(SetSizeOp(shortfall, dims.new(UNPADDED, 0, 0)))
        dims.counts[last_positions] = total - 1
    return True


def _appended(g: Context, past: SSAValue | None, new: SSAValue, used: SSAValue, capacity: int) -> SSAValue:
    """A cache of `capacity` tokens: the first `used` of the past, then the new ones, then zeros."""
    batch, heads, tokens, features = shape_of(new)
    zeros = g.broadcast(g.constant(0, dtype_of(new)), (batch, heads, 1, features))
    parts = [zeros, new] if past is None else [zeros, new, past]
    first_new, first_past = 1, 1 + tokens
    # The past comes last, so that using more of it than there is ends in an index out of range.
    place = positions(g, (1, 1, capacity, 1), TOKEN_AXIS, np.int32)
    token = g.apply("sub", place, used)
    source = g.apply("select", g.apply("less", token, tokens), g.apply("add", token, first_new), 0)
    source = g.apply("select", g.apply("less", place, used), g.apply("add", place, first_past), source)
    return g.gather(g.concat(parts, TOKEN_AXIS), source, TOKEN_AXIS)


def _resized_at_run_time(g: Context, cache: SSAValue, tokens: SSAValue) -> SSAValue:
    """The cache, cut or padded with zeros to a number of tokens that is data. A Pad node does so in a CPU stage."""
    growth = g.apply("sub", g.cast(g.reshape(tokens, ()), np.int64), shape_of(cache)[TOKEN_AXIS])
    pads = g.apply("mul", growth, np.array([0, 0, 0, 0, 0, 0, 1, 0]))
    node = helper.make_node("Pad", ["cache", "pads"], ["resized"], g.name)
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (node.input, node.output))
    (resized,) = g.inline(helper.make_graph([node], "resize", inputs, outputs), [cache, pads])
    return resized


def _with_keys(g: Context, x: SSAValue, keys: Size) -> SSAValue:
    """Scores or their bias, cut or padded with zeros to this many keys."""
    check(rank_of(x) == 4, f"the attention bias must have 4 axes, but has shape {sizes_of(x)}")
    if dims_in([keys]):
        return x  # It then has to be as long as the keys.
    keys = fixed(keys)
    missing = max(keys - shape_of(x)[KEY_AXIS], 0)
    return g.slice_axis(g.pad(x, [0, 0, 0, 0], [0, 0, 0, missing]), KEY_AXIS, range(keys))


def _softmax_with_sink(g: Context, scores: SSAValue, sink: SSAValue | None) -> SSAValue:
    """Softmax with a sink: the score of one more key, which takes its share of the weight and has no value."""
    if sink is None:
        return g.add(SoftmaxOp(scores, KEY_AXIS))
    top = g.apply("max", g.reduce(scores, "max", [KEY_AXIS]), sink)
    powers = g.apply("exp", g.apply("sub", scores, top))
    total = g.apply("add", g.reduce(powers, "add", [KEY_AXIS]), g.apply("exp", g.apply("sub", sink, top)))
    return g.apply("div", powers, total)


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    g: Context,
    query: SSAValue,
    key: SSAValue | None,
    value: SSAValue | None,
    past_key: SSAValue | None,
    past_value: SSAValue | None,
    last_positions: SSAValue,
    longest: SSAValue,
    cosines: SSAValue | None = None,
    sines: SSAValue | None = None,
    position_ids: SSAValue | None = None,
    bias: SSAValue | None = None,
    head_sink: SSAValue | None = None,
    key_scale: SSAValue | None = None,
    value_scale: SSAValue | None = None,
    query_norm: SSAValue | None = None,
    key_norm: SSAValue | None = None,
    new_lengths: SSAValue | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> tuple[SSAValue | None, ...]:
    """The result, and the present keys and values, which have room for the past's tokens or `longest`, if that is more.

    `last_positions` (ONNX Runtime's `seqlens_k`) is each sequence's length less one, with the new tokens.
    `new_lengths` says how many of the new tokens are not padding.
    """
    is_quantized = k_quant_type != "NONE" or v_quant_type != "NONE"
    # Nothing outside reads a cache that is state, so it may keep the tokens that the window has passed.
    is_full_length = not sliding_window_cache or _can_grow(g, past_key)
    check(not is_quantized and is_full_length, "afe has only a float cache of full length: export with one")
    check(query_norm is None and key_norm is None, "afe does not normalise inside it: export the model for the CPU")
    check(not g.wants(3), "afe does not give its scores: export the model without output_qk")
    check((past_key is None) == (past_value is None), "past_key and past_value go together")
    dtype = dtype_of(query)
    query, key, value = _heads(g, query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, _ = sizes_of(query)
    past = 0 if past_key is None else sizes_of(past_key)[TOKEN_AXIS]
    is_whole = new_lengths is None and _uses_all(g, past_key, last_positions, past + tokens)
    check(is_whole or not sliding_window_cache, "a windowed cache needs sequences without padding")
    if is_whole:
        lengths, used = g.operand(past + tokens, np.int32), g.operand(past, np.int32)
    else:
        lengths = g.apply("add", _per_sequence(g, last_positions, fixed(batch)), 1)
        if new_lengths is None:
            fresh = g.apply("min", lengths, fixed(tokens))
        else:
            fresh = _per_sequence(g, new_lengths, fixed(batch))
        used = g.apply("sub", lengths, fresh)
    query_place = g.apply("add", used, positions(g, (1, 1, tokens, 1), TOKEN_AXIS, np.int32))

    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = g.reshape(query_place, (sizes_of(query_place)[0], tokens))
        if position_ids is not None:
            places = _given_positions(g, position_ids, tokens, longest)
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * shape_of(cosines)[-1]}
        query, key = (rotary_embedding(g, x, cosines, sines, places, **options) for x in (query, key))

    is_size_known, capacity = is_whole or constant_value(longest) is not None, past + tokens
    if not is_whole:
        if is_size_known:
            capacity = max(fixed(past), g.number(longest, "total_sequence_length"))
        check(capacity >= tokens, f"total_sequence_length is {capacity}, but there are {tokens} new tokens")
        key, value = (_appended(g, *pair, used, fixed(capacity)) for pair in ((past_key, key), (past_value, value)))
    elif past_key is not None and past_value is not None:
        key, value = g.concat([past_key, key], TOKEN_AXIS), g.concat([past_value, value], TOKEN_AXIS)

    scores = soft_capped(g, scaled_scores(g, widen(g, query), widen(g, key), scale or None), softcap)
    if bias is not None:
        scores = g.apply("add", scores, widen(g, _with_keys(g, bias, capacity)))
    # A query sees the keys from `start` to before `end`.
    following = g.apply("add", query_place, 1)
    has_window = local_window_size >= 0
    start = g.apply("sub", following, local_window_size) if has_window else g.constant(0, np.int32)
    end = lengths
    if causal:
        end = following if is_whole else g.apply("min", following, lengths)
    key_place = positions(g, (1, 1, 1, capacity), KEY_AXIS, np.int32)
    is_seen = g.apply("less", key_place, end)
    if has_window:
        is_seen = g.apply("and", g.apply("less_equal", start, key_place), is_seen)
    if has_window or not is_whole or greatest(tokens) > 1:
        scores = g.apply("select", is_seen, scores, -np.inf)

    sink = None
    if head_sink is not None:
        sink = along(g, widen(g, head_sink), HEAD_AXIS, 4)
    elif smooth_softmax == 1:
        sink = g.constant(0, dtype_of(scores))
    weights = _softmax_with_sink(g, scores, sink)
    if local_window_size >= 0:  # The window of a padding token may hold no key.
        weights = g.apply("select", g.apply("less", start, end), weights, 0)
    y = g.cast(join_heads(g, grouped_matmul(g, weights, widen(g, value))), dtype)

    if is_size_known or past_key is None:
        return y, key, value
    size = g.apply("max", longest, past)
    return y, *(_resized_at_run_time(g, x, size) if g.wants(output) else None for output, x in ((1, key), (2, value)))
