"""What every patch of a model must keep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from samebits.core.patching import Patch
from samebits.core.settings import trace
from samebits.core.testing.inputs import normal


def output_and_gradients(model: nn.Module, run: Callable[[], Tensor]) -> dict[str, Tensor]:
    model.zero_grad()
    output = run()
    output.backward(normal(output.shape, 99).to(output))
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output.detach(), **gradients}


def assert_agree(got: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    """By the norm of each tensor's error over its own norm."""
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert (got[name].dtype, got[name].shape) == (x.dtype, x.shape), name
        error, size = (float(torch.linalg.vector_norm(y.double())) for y in (got[name] - x, x))
        assert error <= tolerance * size, f"{name} of size {size:.3g} is off by {error:.3g}"


def assert_patch_keeps_the_model(
    model: nn.Module, run: Callable[[], Tensor], patch: Callable[[], Patch], tolerance: float
) -> set[str]:
    """Checks results, saved names, a repeat and `undo`. Returns the ops that ran both ways."""
    expected, saved = output_and_gradients(model, run), list(model.state_dict())
    with patch() as handle, trace() as records:
        with patch() as inner:
            assert inner.replaced == handle.replaced != ()
        assert_agree(output_and_gradients(model, run), expected, tolerance)
        assert list(model.state_dict()) == saved
    assert sum(handle.calls.values()) > 0
    with trace() as after_undo, torch.no_grad():
        run()
    assert after_undo == []
    forward, backward = (
        {record.op for record in records if record.direction == direction}
        for direction in ("forward", "backward")
    )
    return forward & backward


@contextmanager
def one_rank_mesh() -> Iterator[DeviceMesh]:
    """Enough for `fully_shard` to make DTensors of parameters, and gather them around each call."""
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield init_device_mesh("cpu", (1,))
    finally:
        distributed.destroy_process_group()
