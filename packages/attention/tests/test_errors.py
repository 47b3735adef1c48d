"""An error names the argument, what came and what is accepted."""

import math

import pytest
import torch

from samebits.attention import attention, paged_attention, rope, write_kv

Q, K, POOL = torch.zeros(2, 5, 4, 8), torch.zeros(2, 5, 2, 8), torch.zeros(3, 16, 2, 8)
OFFSETS, TABLE, LENGTHS = torch.tensor([0, 2, 5]), torch.tensor([[0], [1]]), torch.tensor([5, 9])
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens": OFFSETS}
RANGES, COS, SLOTS = torch.tensor([[0, 5], [1, 5]]), torch.ones(5, 4), torch.arange(10).view(2, 5)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"k": K.half()}, TypeError, "k must have the dtype of q, torch.float32, got .*16"),
        ({"v": K[..., :4]}, ValueError, r"v must have the shape of k, \[2, 5, 2, 8\]"),
        ({"q": Q[0]}, ValueError, r"q must be \[B, T, H, D\], or \[T, H, D\] with cu_seqlens"),
        ({"q": Q[:1]}, ValueError, r"k must be \[1, L, G, 8\], got \[2, 5, 2, 8\]"),
        ({"q": Q[..., :4]}, ValueError, "k must have q's head size, 4, got 8"),
        ({"q": Q[:, :, :3]}, ValueError, "k must have a number of heads that divides q's 3, got 2"),
        ({"causal": None}, TypeError, "causal must be True or False, got None"),
        ({"scale": 0.0}, ValueError, "scale must be between"),
        ({"scale": math.nan}, ValueError, "scale must be between .* got nan"),
        ({"softcap": -1}, ValueError, "softcap must be between"),
        ({"window": 0}, ValueError, "window must be between 1 and"),
        ({"window": (3, 0)}, TypeError, "window must be an integer, got tuple"),
        ({"window": 3, "causal": False}, ValueError, "window needs causal=True"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks must have shape \[4\], got \[2\]"),
        ({"sinks": torch.zeros(4).half()}, TypeError, "sinks must have the dtype of q"),
        ({"cu_seqlens": OFFSETS}, ValueError, r"q must be \[T, H, D\] or \[1, T, H, D\] with"),
        ({"cu_seqlens_k": OFFSETS}, ValueError, "cu_seqlens_k needs cu_seqlens"),
        (PACKED | {"cu_seqlens": OFFSETS[:0]}, ValueError, r"cu_seqlens must be \[N \+ 1\]"),
        (PACKED | {"cu_seqlens_k": OFFSETS[1:]}, ValueError, r"_k must have shape \[3\]"),
        (PACKED | {"q": Q[0, :3]}, ValueError, "cu_seqlens_k is needed, since q has 3 tokens"),
        (PACKED | {"key_range": RANGES}, ValueError, "key_range and query_range are for a padded"),
        (PACKED | {"cu_seqlens_k": OFFSETS + 1, "validate": True}, ValueError, "_k must end at"),
        (PACKED | {"cu_seqlens_k": OFFSETS.flip(0)}, ValueError, "cu_seqlens_k must never"),
        ({"key_range": RANGES.bool()}, TypeError, "key_range must have dtype torch.int32 or"),
        ({"query_range": RANGES[0]}, ValueError, r"query_range must have shape \[2, 2\]"),
        ({"query_range": RANGES + 1, "validate": True}, ValueError, "query_range must ascend"),
        ({"dropped_keys": LENGTHS[:1]}, ValueError, r"dropped_keys must have shape \[2\]"),
        ({"dropped_keys": -LENGTHS, "validate": True}, ValueError, "dropped_keys must be between"),
    ],
)
def test_attention(change, kind, message):
    with pytest.raises(kind, match=message):
        attention(**{"q": Q, "k": K, "v": K} | change)


def test_validate_accepts_padding_that_ends_before_the_queries():
    ranges = torch.tensor([[0, 2], [1, 5]])
    result = attention(Q[:, :2], K, K + 1, key_range=ranges, validate=True)
    assert result.flatten(1).mean(1).tolist() == [0, 1]


PAGED = {
    "q": Q,
    "key_pages": POOL,
    "value_pages": POOL,
    "block_table": TABLE,
    "kv_lengths": LENGTHS,
}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": Q[0, 0]}, ValueError, r"q must be \[S, H, D\] or \[S, T, H, D\]"),
        ({"cu_seqlens": OFFSETS}, ValueError, r"q must be \[T, H, D\] with cu_seqlens"),
        ({"key_pages": POOL.half()}, TypeError, "key_pages must have the dtype of q"),
        ({"value_pages": POOL[:2]}, ValueError, "value_pages must have the shape of key_pages"),
        (dict.fromkeys(["key_pages", "value_pages"], POOL[:, :8]), ValueError, "multiple of 16"),
        ({"block_table": TABLE[:1]}, ValueError, r"block_table must be \[2, pages\]"),
        ({"block_table": TABLE.float()}, TypeError, "block_table must have dtype"),
        ({"kv_lengths": OFFSETS}, ValueError, r"kv_lengths must have shape \[2\], got \[3\]"),
    ],
)
def test_paged_attention(change, kind, message):
    with pytest.raises(kind, match=message):
        paged_attention(**PAGED | change)


def test_paged_attention_has_no_gradient():
    result = paged_attention(**PAGED | {"q": Q.clone().requires_grad_()})
    with pytest.raises(RuntimeError, match="paged_attention has no gradient"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": Q[0, 0, 0]}, ValueError, r"x must be \[..., H, D\], got \[8\]"),
        ({"cos": torch.ones(5, 8)}, ValueError, "cos must have a column for each pair .* 1 to 4"),
        ({"x": Q.transpose(1, 2)}, ValueError, r"cos must broadcast to \[2, 4, 4\], got \[5, 4\]"),
        ({"cos": COS[None, :, None]}, ValueError, "cos has no dimension for heads"),
        ({"sin": COS[:1]}, ValueError, r"sin must have the shape of cos, \[5, 4\]"),
        ({"sin": COS.half()}, TypeError, "sin must have the dtype of cos, torch.float32"),
        ({"sin": COS.clone().requires_grad_()}, ValueError, "no gradient for cos and sin"),
    ],
)
def test_rope(change, kind, message):
    with pytest.raises(kind, match=message):
        rope(**{"x": Q, "cos": COS, "sin": COS} | change)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"v": K[:1]}, ValueError, "v must have the shape of k"),
        ({"slots": SLOTS[0]}, ValueError, r"slots must have shape \[2, 5\], got \[5\]"),
        ({"slots": SLOTS.float()}, TypeError, "slots must have dtype"),
        ({"key_pages": POOL.half()}, TypeError, "key_pages must have the dtype of k"),
        ({"key_pages": POOL.transpose(1, 2)}, ValueError, r"must be \[P, page_size, 2, 8\]"),
        ({"value_pages": POOL[:2]}, ValueError, "value_pages must have the shape of key_pages"),
        ({"value_pages": POOL.mT.contiguous().mT}, ValueError, "value_pages must have a last"),
        ({"value_pages": POOL[:1].expand_as(POOL)}, ValueError, "and not overlap itself"),
        ({"value_pages": POOL.clone().requires_grad_()}, ValueError, "can't require a gradient"),
        ({"value_pages": torch._neg_view(POOL)}, ValueError, "can't be a lazily negated view"),
    ],
)
def test_write_kv(change, kind, message):
    inputs = {"k": K + 1, "v": K + 1, "key_pages": POOL, "value_pages": POOL, "slots": SLOTS}
    with pytest.raises(kind, match=message):
        write_kv(**inputs | change)
    assert not POOL.any()
