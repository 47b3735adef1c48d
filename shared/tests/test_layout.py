import torch
from hypothesis import given
from hypothesis import strategies as st

from samebits.core.layout import as_rows, row_batches, starts_rows_on_vectors, writable_in_place


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=6))
    strides = [draw(st.sampled_from([0, 1, 1, 2, 3, 6, 9, 27, 100])) for _ in shape]
    return torch.arange(2000).as_strided(shape, strides, 5)


@given(views())
def test_rows_reach_every_element_in_order(view):
    rows = as_rows(view)
    memory = rows.tensor.as_strided((rows.tensor.untyped_storage().nbytes() // 8,), (1,), 0)
    for number, expected in enumerate(view.reshape(rows.rows, rows.width)):
        above, inner = divmod(number, rows.inner)
        outer, middle = divmod(above, rows.middle)
        start = rows.tensor.storage_offset() + inner * rows.inner_stride
        start += middle * rows.middle_stride + outer * rows.outer_stride
        assert memory[start : start + rows.width].tolist() == expected.tolist()
    if view.ndim <= 4 and view.stride(-1) == 1:
        assert rows.tensor is view
    if writable_in_place(view):
        assert rows.tensor is view
        assert len(view.unique()) == view.numel()


def test_batches_cover_every_row_once():
    tensor = torch.arange(3 * 6 * 20_000).view(3, 6, 20_000)[:, 1:]
    batches = list(row_batches(tensor))
    assert len(batches) == 3
    for rows, index in batches:
        assert torch.equal(tensor[None][index], tensor.flatten(0, 1)[rows])
    assert [rows.start for rows, _ in batches] + [15] == [0] + [rows.stop for rows, _ in batches]


def test_a_batch_within_the_last_row_dimension_is_a_view():
    tensor = torch.arange(2 * 3 * 5 * 2**16).view(2, 3, 5, 2**16)[:, 1:, 1:]
    for rows, index in row_batches(tensor):
        assert tensor[None][index]._base is tensor._base
        assert torch.equal(tensor[None][index], tensor.flatten(0, 2)[rows])


def test_repeated_rows_are_copied_once():
    rows = as_rows(torch.ones(()).expand(4, 1000, 8))
    assert (rows.rows, rows.tensor.untyped_storage().nbytes()) == (4000, 32)


@given(views(), st.integers(0, 3))
def test_rows_start_on_vectors_exactly_when_their_addresses_do(view, shift):
    memory = torch.arange(2000, dtype=torch.int64)  # a value is its address, and two fill a vector
    for unit in (view.stride(-1), 1):
        shifted = memory.as_strided(view.shape, (*view.stride()[:-1], unit), shift)
        expected = unit == 1 and not (shifted[..., 0] % 2).any()
        assert starts_rows_on_vectors(shifted) == expected
