"""Tables as models hold them: a row a frame, six tables in one, and a sample's own indexed rows."""

from unittest import mock

import pytest
import torch

from samebits.adaln import adaln, gated_residual, gated_residual_modulate, modulate, ops
from samebits.adaln.layout import layout_of, tables_of
from samebits.adaln.views import table_views, token_views
from samebits.core import use_backend
from samebits.core.check import error_against
from samebits.core.testing import assert_same_bits, integers, normal

B, S, H = 2, 6, 8
ROWS = {"sample": (1, False), "frame": (3, False), "token": (S, False), "index": (3, True)}
ROWS |= {"index of one row": (1, True), "index of S rows": (S, True)}
each_kind_of_row = pytest.mark.parametrize("rows", ROWS)


def make(rows, device, dtype=torch.float32):
    """x, a branch, Wan's `[B, T, 6, H]` table, and an index or None."""
    count, indexed = ROWS[rows]
    shapes = (B, S, H), (B, S, H), (B, count, 6, H)
    leaves = [normal(x, at).to(device, dtype).requires_grad_() for at, x in enumerate(shapes)]
    return *leaves, integers((B, S), 3, high=count).to(device) if indexed else None


def block(x, branch, table, index):
    y, gate = adaln(x, table, index, sublayer=0)
    shift, scale, last_gate = table.chunk(6, 2)[3:]  # each is [B, T, 1, H]
    x, z = gated_residual_modulate(x, branch, gate, scale, shift, index)
    return y, z, gated_residual(x, branch, last_gate, index)


def plain_block(x, branch, table, index):
    if index is None:
        index = torch.arange(S, device=x.device) // (S // table.shape[1])
    tables = table[torch.arange(len(x), device=x.device)[:, None], index].unbind(2)

    def modulated(x, shift, scale):
        return torch.nn.functional.layer_norm(x, (H,), eps=1e-6) * (1 + scale) + shift

    updated = x + tables[2] * branch
    return modulated(x, *tables[:2]), modulated(updated, *tables[3:5]), updated + tables[5] * branch


def results(function, *inputs):
    """Each output is its own upstream gradient, so a sample's depends on that sample alone."""
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(outputs, inputs[:3], [y.detach() for y in outputs])]


@each_kind_of_row
def test_a_block_is_close_to_float64(rows, backend, device):
    exact = results(plain_block, *make(rows, device, torch.float64))
    for actual, expected in zip(results(block, *make(rows, device)), exact, strict=True):
        assert error_against(actual, expected, "relative") < 1e-6


@pytest.mark.sanitize
@pytest.mark.parametrize("rows", ["frame", "index"])
def test_a_sample_alone_has_the_references_bits_in_a_batch(rows, backend, device):
    inputs = make(rows, device, torch.bfloat16)
    with use_backend("reference"):
        alone = results(block, *(x if x is None else x[1:] for x in inputs))
    assert_same_bits([x[1:] for x in results(block, *inputs)], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("indexed", [False, True])
def test_a_video_at_wans_width(indexed, kernels, device):
    shapes = (2, 21 * 390, 1536), (2, 21 * 390, 1536), (2, 21, 6, 1536)
    x, branch, table = (normal(shape, at).to(device) for at, shape in enumerate(shapes))
    inputs = [each.requires_grad_() for each in (x.bfloat16(), branch.bfloat16(), table)]
    index = integers(shapes[0][:2], 3, high=21).to(device) if indexed else None
    with use_backend("reference"):
        expected = results(block, *inputs, index)
    assert_same_bits(results(block, *inputs, index), expected)


@each_kind_of_row
def test_kernels_read_the_table_where_it_lies(rows):
    x, _, table, index = make(rows, "cpu")
    with mock.patch.object(ops, "_modulate", wraps=ops._modulate) as op:
        _, gate = adaln(x, table, index, sublayer=1)
    call = op.call_args.args[0]
    tables = tables_of(call)
    views = table_views(tables, call.rows_by, layout_of(call, tables))[:2] + token_views(call.x)
    read = [gate, *(view.tensor for view in views)]
    held = table[:, :, 5], table[:, :, 3], table[:, :, 4], x
    assert [each.data_ptr() for each in read] == [each.data_ptr() for each in held]


def test_every_spelling_of_a_modulation_has_the_same_bits():
    x, _, table, _ = make("frame", "cpu")
    one = table[:, 0]
    for sublayer in (0, 1):
        part = slice(3 * sublayer, 3 * sublayer + 3)
        expected = adaln(x, one[:, part].flatten(1))
        for spelling in (one, one.flatten(1), one[:, None], one.flatten(1)[:, None]):
            assert_same_bits(adaln(x, spelling, sublayer=sublayer), expected)
        assert_same_bits(adaln(x, one[:, part]), expected)
        expected = adaln(x, table, sublayer=sublayer)
        assert_same_bits(adaln(x, table.flatten(2), sublayer=sublayer), expected)
        assert_same_bits(adaln(x, table[:, :, part]), expected)


def test_a_frames_row_gives_the_bits_of_its_copy_for_each_token(backend, device):
    x, _, table, _ = make("frame", device, torch.bfloat16)
    scale = table[:, :, 1]
    expected = modulate(x, scale.repeat_interleave(2, 1))
    after_text = torch.cat([x[:, :1], x], 1)[:, 1:]
    frames_second = table.transpose(1, 2).contiguous().chunk(6, 1)[1]  # [B, 1, T, H]
    assert_same_bits(modulate(x, scale), expected)
    assert_same_bits(modulate(after_text, frames_second), expected)
    assert not torch.equal(modulate(x, scale.repeat(1, 2, 1)), expected)


@pytest.mark.parametrize("shape", [(0, S, H), (B, 0, H)], ids=str)
def test_frames_with_no_tokens(shape, backend, device):
    scale = normal((shape[0], 3, H), 0).to(device).requires_grad_()
    y = modulate(torch.ones(shape, device=device), scale)
    y.sum().backward()
    assert y.shape == shape
    assert_same_bits(scale.grad, torch.zeros(scale.shape))
