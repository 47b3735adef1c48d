"""`write_kv` writes its slots, and nothing else."""

import pytest
import torch

from samebits.attention import attention, paged_attention, write_kv
from samebits.core.testing import assert_same_bits, integers, normal

LAYOUTS = {
    "two pools": lambda x: x.unbind(),
    "in one page": lambda x: x.transpose(0, 1).contiguous().unbind(1),
    "heads first, in one row": lambda x: (
        x.permute(1, 3, 2, 0, 4).contiguous().transpose(1, 2).unbind(3)
    ),
    "at an odd offset": lambda x: torch.cat([x, x], 4)[..., 1 : 1 + x.shape[4]].unbind(),
}


def arguments(device, layout="two pools", size=64, dtype=torch.bfloat16, page_size=16):
    """k and v are parts of a joined projection."""
    k, v = normal((3, 7, 7, size), 0, dtype=dtype).to(device)[:, :, 1:].chunk(2, 2)
    pools = LAYOUTS[layout](normal((2, 5, page_size, 3, size), 1, dtype=dtype).to(device))
    slots = integers((5 * page_size,), 2, high=2**62).argsort()[:21].view(3, 7).to(device)
    return k, v, *pools, slots


def after_writing(k, v, key_pages, value_pages, slots):
    pools = torch.stack([key_pages, value_pages]).flatten(1, 2)
    kept = (slots >= 0) & (slots < pools.shape[1])
    pools[:, slots[kept]] = torch.stack([k[kept], v[kept]])
    return list(pools.view(2, *key_pages.shape))


def assert_writes(*inputs, function=write_kv):
    expected = after_writing(*inputs)
    assert function(*inputs) is None
    assert_same_bits(inputs[2:4], expected, nan_payload=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", list(LAYOUTS))
def test_any_layout(layout, backend, device):
    inputs = arguments(device, layout)
    inputs[-1][1, 2:4] = -1
    assert_writes(*inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("size", "dtype"), [(72, torch.float16), (5, torch.float32), (8, torch.float32)]
)
def test_any_size_with_int32_slots(size, dtype, backend, device):
    *tensors, slots = arguments(device, size=size, dtype=dtype, page_size=48)
    assert_writes(*tensors, slots.int().T.contiguous().T)


def test_every_bit_is_copied(backend, device):
    k, *others = arguments(device)
    bits = integers(k.shape, 3, high=2**16).to(device, torch.int16) | 0x7F00
    assert_writes(bits.view(k.dtype), *others)


@pytest.mark.sanitize
@pytest.mark.parametrize("slot", [-2, 80, 2**32 + 3, -(2**63)])
def test_a_slot_outside_the_pool_is_skipped(slot, backend, device):
    inputs = arguments(device)
    inputs[-1][1, 0] = slot
    before = [pool.clone() for pool in inputs[2:4]]
    with pytest.raises(ValueError, match=f"slots must .* got {slot} for token 7"):
        write_kv(*inputs, validate=True)
    assert_same_bits(inputs[2:4], before)
    assert_writes(*inputs)


def test_no_tokens_or_no_pages(backend, device):
    k, v, key_pages, value_pages, slots = arguments(device)
    assert_writes(k[:0], v[:0], key_pages, value_pages, slots[:0])
    assert_writes(k, v, key_pages[:0], value_pages[:0], slots)


def test_no_gradient_enters_the_pool(backend, device):
    k, v, key_pages, value_pages, slots = arguments(device)
    assert_writes(k.clone().requires_grad_(), v, key_pages, value_pages, slots)
    assert not key_pages.requires_grad


def test_a_backward_that_saved_the_pool_raises(backend, device):
    k, v, key_pages, value_pages, slots = arguments(device)
    for _ in range(3):  # the third takes the fast path
        loss = (value_pages * k.new_ones((), requires_grad=True)).sum()
        write_kv(k, v, key_pages, value_pages, slots)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_repeated_calls_and_inference_mode(backend, device):
    with torch.inference_mode():
        k, v, *pools, slots = arguments(device, "in one page")
        for turn in range(4):
            assert_writes(k + turn, v - turn, *pools, slots.roll(turn))


def test_a_compiled_decode_step_sees_its_own_write(run):
    q, k, v = run.sample((1, 20)).values()
    pool, table = k.new_zeros(2, 2, 16, *k.shape[2:]), run.indices([[1, 0]])

    def step(q, k, v, pool, slots, lengths):
        write_kv(k, v, pool[:, 0], pool[:, 1], slots)
        return paged_attention(q, pool[:, 0], pool[:, 1], table, lengths)

    torch.compiler.reset()
    compiler = "aot_eager" if q.is_cpu else "inductor"
    compiled, slots = (
        torch.compile(step, fullgraph=True, backend=compiler),
        run.indices([range(16, 36)]) % 32,
    )
    results = [
        compiled(q[:, at], k[:, at], v[:, at], pool, slots[:, at], run.indices([at + 1]))
        for at in range(20)
    ]
    assert_same_bits(torch.stack(results, 1), attention(q, k, v))


@pytest.mark.gpu
def test_a_graph_follows_new_slots(kernels, device):
    inputs = arguments(device)
    write_kv(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_kv(*inputs)
    inputs[-1].add_(5)
    assert_writes(*inputs, function=lambda *_: graph.replay())


@pytest.mark.gpu
def test_a_slot_past_2_to_the_31_elements(kernels, device):
    k, v, *_ = arguments(device)
    pool = k.new_empty(2**31 // (2 * 16 * 3 * 64) + 3, 2, 16, 3, 64)
    slots = torch.arange(21, dtype=torch.int32, device=device).view(3, 7) + 16 * (len(pool) - 2)
    write_kv(k, v, *pool.unbind(1), slots)
    written = pool[-2:].transpose(0, 1).flatten(1, 2)[:, :21]
    assert_same_bits(written, torch.stack([k, v]).flatten(1, 2))
    del pool, written
    torch.cuda.empty_cache()
