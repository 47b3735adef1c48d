import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from samebits.core.patching import (
    PatchError,
    Site,
    call_through,
    child_sites,
    has_user_hooks,
    install,
)
from samebits.core.testing import assert_same_bits, normal
from samebits.core.testing.patches import one_rank_mesh

X = normal((3, 4), 0)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(4, 4, bias=False)
        self.child.weight.data = normal((4, 4), 1)

    def forward(self, x):
        return self.child(x)


def fused(child, x, shift):
    return (x @ child.weight + shift).sin()


def forward(parent, x):
    return call_through(parent.child, fused, x, 2 * x)


def patch(model, opened=True):
    children = child_sites("child.", model.child) if opened else []
    return install([Site("forward", model, "forward", forward, {}), *children], wanted="")


def offload(model):
    from accelerate import cpu_offload

    cpu_offload(model.child, "cpu")


def checkpoint(model, kind=CheckpointImpl.NO_REENTRANT):
    model.child = checkpoint_wrapper(model.child, kind)


def save_with_an_adapter(model):
    from peft.utils.other import ModulesToSaveWrapper

    model.child = ModulesToSaveWrapper(model.child, "default")
    model.child.original_module.weight.data.zero_()


def results(model):
    x = X.clone().requires_grad_()
    y = model(x)
    y.sum().backward()
    return [y, x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize("order", ["patch first", "wrap first", "no child sites"])
@pytest.mark.parametrize(
    "wrap",
    [offload, checkpoint, lambda m: checkpoint(m, CheckpointImpl.REENTRANT), save_with_an_adapter],
)
def test_wrappers_change_no_bit(wrap, order):
    plain, model = Parent(), Parent()
    patch(plain)
    steps = [lambda: patch(model, order != "no child sites"), lambda: wrap(model)]
    for step in steps[:: -1 if order == "wrap first" else 1]:
        step()
    kept = 2 if wrap is offload else 3  # an offloaded weight keeps no gradient
    assert_same_bits(results(model), results(plain)[:kept])
    assert_same_bits(model.child(X.clone().requires_grad_()), plain.child(X))


@pytest.mark.parametrize("opened", [True, False])
def test_a_child_that_is_its_own_fsdp2_unit(opened):
    from torch.distributed.fsdp import fully_shard

    plain, model = Parent(), Parent()
    patch(plain), patch(model, opened)
    with one_rank_mesh() as mesh:
        fully_shard(model.child, mesh=mesh)
        fully_shard(model, mesh=mesh)
        assert not has_user_hooks(model.child)
        *got, gradient = results(model)
        assert_same_bits([*got, gradient.full_tensor()], results(plain))


@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize(
    "wrap", [id, checkpoint, lambda m: m.child.register_forward_hook(lambda *call: -call[2])]
)
def test_compiled(wrap, opened):
    model = Parent()
    wrap(model)
    patch(model, opened)
    expected = results(copy.deepcopy(model))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=opened or wrap is id)
    assert_same_bits(results(compiled), expected)


def test_threads_keep_their_own_functions():
    child, all_inside = nn.Identity(), Barrier(3, timeout=30)
    child.register_forward_pre_hook(lambda *call: all_inside.wait() * 0 or None)
    assert has_user_hooks(checkpoint_wrapper(child))
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call_through, child, lambda _, x, n=n: x * n, 1) for n in (2, 3)]
        calls.append(pool.submit(child, 1))
    assert [call.result() for call in calls] == [2, 3, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_an_opened_child_takes_a_patch_of_its_own(order):
    model = Parent()
    model.child.register_forward_hook(lambda *call: None)
    before, site = (
        set(vars(model.child)),
        Site("own", model.child, "forward", fused, {"shift": 1}),
    )
    with_parent, own = patch(model), install([site], wanted="")
    assert (with_parent.replaced, own.replaced) == (("forward",), ("own",))
    first, last = [with_parent, own][::order]
    first.undo()
    assert_same_bits(model(X), fused(model.child, X, 1 if last is own else 2 * X))
    last.undo()
    assert set(vars(model.child)) == before


def test_a_child_whose_forward_was_overwritten_is_an_error():
    model = Parent()
    patch(model)
    model.child.forward = lambda x, *args, **kwargs: x
    with pytest.raises(PatchError, match=r"Linear\.forward was replaced by other code"):
        model(X)
