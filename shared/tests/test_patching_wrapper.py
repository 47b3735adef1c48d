import copy

import pytest
import torch
from torch import nn

from samebits.core.patching import PatchError, Site, Wrapper, install, patched_methods

ONE = torch.ones(1)


class Doubling(Wrapper):
    def __init__(self):
        self.events = []

    def __call__(self, run, owner, x):
        return 2 * run(x)

    def attach(self):
        self.events.append("attach")

    def detach(self):
        self.events.append("detach")


def plus_ten(module, x):
    return x + 10


def wrap(module, wrapper=None):
    site = Site("forward", module, "forward", wrapper or Doubling(), {}, wraps=True)
    return install([site], wanted="module")


def replace(module):
    return install([Site("forward", module, "forward", plus_ten, {})], wanted="module")


@pytest.mark.parametrize(("first", "second", "left"), [(wrap, replace, 11), (replace, wrap, 2)])
def test_it_goes_around_another_patch_in_either_order(first, second, left):
    module = nn.Identity()
    earlier, later = first(module), second(module)
    assert module(ONE) == 22
    earlier.undo()
    assert module(ONE) == left
    later.undo()
    assert (module(ONE), patched_methods(module)) == (1, {})


def test_later_patches_share_the_first_wrapper():
    module, wrapper = nn.Identity(), Doubling()
    first, second = wrap(module, wrapper), wrap(module)
    first.undo()
    assert (module(ONE), wrapper.events) == (2, ["attach"])
    second.undo()
    assert (module(ONE), wrapper.events) == (1, ["attach", "detach"])


def test_a_copy_keeps_its_own():
    module = nn.Identity()
    with wrap(module):
        other = copy.deepcopy(module)
    with wrap(other):
        assert other(ONE) == 2
    assert other(ONE) == 2
    wrap(other).undo()
    assert other(ONE) == 1


def test_other_code_inside_it_is_not_bypassed():
    module = nn.Identity()
    module.forward = lambda x: x + 3
    with wrap(module):
        with pytest.raises(PatchError, match="already wrapped or replaced"):
            replace(module)
        assert module(ONE) == 8
    assert module(ONE) == 4
