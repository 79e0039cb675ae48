"""The attention operators of ONNX Runtime's own domain, with their caches and rotary embeddings."""

from __future__ import annotations

import contextlib

from kernsmith import lang, ops
from kernsmith.frontends.onnx.known import NotKnown
from kernsmith.frontends.onnx.operators.microsoft import plus
from kernsmith.frontends.onnx.registry import Ints, Node, contributed, require
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, at_most, divide
from kernsmith.lang import Tensor


def _heads(x: Tensor, count: Extent) -> Tensor:
    """(batch, length, heads * depth) as (batch, heads, length, depth)."""
    return ops.transpose(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _merged(x: Tensor) -> Tensor:
    return ops.flatten(ops.transpose(x, (0, 2, 1, 3)), 2)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is (batch, heads, length, depth), and `positions` (batch, length)."""
    cos, sin = (ops.unsqueeze(ops.take(table, positions), 1) for table in (cos, sin))
    return ops.rotary_embedding(x, cos, sin, bool(interleaved))


@contributed("RotaryEmbedding", limits="No packed batches, and only `scale=1`")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require("is_packed_batching", is_packed_batching, 0)
    require("scale", scale, 1.0)
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:  # The position of the first token.
        positions = ops.add(ops.reshape(positions, (1, 1)), ops.arange(heads.shape[2]))
    if rotary_embedding_dim:
        cos, sin = (ops.slice(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    result = _rotated(heads, positions, cos, sin, interleaved)
    return result if x.ndim == 4 else _merged(result)


def _score_bias(key: Tensor, mask: Tensor | None, filter_value: float, bias: Tensor | None) -> Tensor | None:
    """What a padding mask and an attention bias add to the scores."""
    if mask is None:
        return bias
    batch, _, length, _ = key.shape
    if mask.ndim == 1:
        count, rest = divide(mask.shape[0], batch)
        if count not in (1, 2) or rest != 0:
            raise Error(f"a mask of shape {mask.shape} is not supported")
        ends, *starts = ops.split(ops.unsqueeze(mask, 1), 1 if count == 1 else 2)
        mask = ops.less(ops.arange(length), ends)
        if starts:
            mask = ops.bitwise_and(mask, ops.greater_equal(ops.arange(length), starts[0]))
    if mask.ndim > 3:
        raise Error(f"a mask of shape {mask.shape} is not supported")
    return plus(ops.where(ops.unsqueeze(mask, (1, 2) if mask.ndim == 2 else 1), 0.0, filter_value), bias)


@contributed("MultiHeadAttention", limits="Separate query, key and value; no shared cache buffer; no `qk` output")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    parts = [query, key, value]
    if bias is not None:
        shifts = ops.split(bias, [query.shape[2], query.shape[2], bias.shape[0] - 2 * query.shape[2]])
        parts = [ops.add(part, shift) if part.ndim == 3 else part for part, shift in zip(parts, shifts, strict=True)]
    query, key, value = (_heads(part, num_heads) if part.ndim == 3 else part for part in parts)
    if past_key is not None and past_value is not None:
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
    added = _score_bias(key, mask, mask_filter_value, attention_bias)
    result = ops.attention(query, key, value, added, causal=bool(unidirectional), scale=scale or None)
    return [_merged(result), key, value]


@contributed("Attention", limits="No rotary embedding, no shared cache buffer, and no mask of rank 4")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    node: Node,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    require("do_rotary", do_rotary, 0)
    require("past_present_share_buffer", past_present_share_buffer, 0)
    query, key, value = ops.split(ops.matmul(x, weights, bias), qkv_hidden_sizes or 3, 2)
    past_key, past_value = (None if past is None else ops.take(past, n) for n in (0, 1))
    result, *present = multi_head_attention(
        *(query, key, value, None, mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [result] if node.output_count == 1 else [result, ops.stack(present)]


@contributed(
    "GroupQueryAttention",
    limits="See [caches](models.md#key-value-caches). No quantised cache, head sink or norms",
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    node: Node,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    require("causal", causal, 1)
    require("smooth_softmax", smooth_softmax, 0, -1)
    if last_positions is None:
        raise Error("its input seqlens_k is required")
    if key is None or value is None:
        packed = _heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = ops.split(packed, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query, key, value = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    length = query.shape[2]
    # A first prompt is padded on the right, so it starts at zero even where it is shorter than the batch's longest.
    lengths = ops.add(ops.cast(ops.reshape(last_positions, (-1, 1)), DType.INT64), 1)
    starts = ops.maximum(ops.subtract(lengths, length), 0)
    if do_rotary:
        if cos is None or sin is None:
            raise Error("do_rotary needs the tables of cosines and sines")
        places = ops.add(starts, ops.arange(length)) if positions is None else positions
        query, key = (_rotated(part, places, cos, sin, rotary_interleaved) for part in (query, key))
    present = [key, value]
    if past_key is not None and past_value is not None:
        total = _total_length(node, total_length, past_key.shape[2], length)
        present = [_appended(past, new, starts, lengths, total) for past, new in ((past_key, key), (past_value, value))]
        key, value = (ops.slice(cache, 2, 0, total) for cache in present)
    seen = ops.unsqueeze(ops.less(ops.arange(key.shape[2]), lengths), (1, 2))
    result = ops.attention(
        query,
        key,
        value,
        seen if attention_bias is None else ops.where(seen, attention_bias, float("-inf")),
        causal=True,
        scale=scale or None,
        offset=ops.unsqueeze(starts, (2, 3)),
        window=local_window_size if local_window_size >= 0 else None,
        softcap=softcap,
    )
    return [_merged(result), *present]


def _total_length(node: Node, total_length: Tensor | None, past: Extent, new: Extent) -> Extent:
    """How many rows of the cache a call uses. Published models take that from the shape of their mask."""
    with contextlib.suppress(NotKnown):
        total: Extent = past + new if total_length is None else node.known(total_length).item()
        if at_most(total, past) or at_most(past, total):
            return total
    return past + new


def _appended(past: Tensor, new: Tensor, starts: Tensor, lengths: Tensor, total: Extent) -> Tensor:
    room = (
        past if at_most(total, past.shape[2]) else ops.pad(past, [(0, 0), (0, 0), (0, total - past.shape[2]), (0, 0)])
    )
    # What lies past a batch item's end may be anything, even NaN, which a zero weight would not remove.
    used = (*past.shape[:2], total, past.shape[3])
    cleared = lang.scatter(room, used, lambda *at: (at, 0, at[2] >= lengths[at[0], 0]), name="clear_cache")
    return ops.update_cache(cleared, new, ops.flatten(starts), 2)
