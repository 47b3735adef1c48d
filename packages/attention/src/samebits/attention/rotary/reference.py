"""The contract in PyTorch: each product and sum is rounded to float32."""

from torch import Tensor

from samebits.attention.rotary.calls import Rotate, Rotated, Write, Written


def rope(call: Rotate, out: Rotated) -> None:
    _turn(call, call.sin, out.result)


def rope_backward(call: Rotate, out: Rotated) -> None:
    _turn(call, -call.sin, out.result)


def _turn(call: Rotate, sin: Tensor, result: Tensor) -> None:
    pairs = sin.shape[-1]
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if call.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    cos, sin = call.cos.float().unsqueeze(-2), sin.float().unsqueeze(-2)
    a, b = call.x[..., first].float(), call.x[..., second].float()
    result[..., first] = (a * cos).sub_(b * sin)
    result[..., second] = (b * cos).add_(a * sin)
    if 2 * pairs < result.shape[-1]:
        result[..., 2 * pairs :] = call.x[..., 2 * pairs :]


def write_kv(call: Write, out: Written) -> None:
    pages, page_size = call.key_pages.shape[:2]
    kept = (call.slots >= 0) & (call.slots < pages * page_size)
    slots = call.slots[kept]
    place = (slots // page_size, slots % page_size)
    call.key_pages[place], call.value_pages[place] = call.k[kept], call.v[kept]
