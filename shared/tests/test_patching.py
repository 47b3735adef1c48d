import copy
import functools
import inspect
import operator
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from samebits.core.patching import (
    PatchError,
    Site,
    digest,
    function_site,
    install,
    known_digest,
    modules_of,
)

ONE = torch.ones(1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.weight


def scaled(layer, x, *, factor):
    return x * layer.weight * factor


def patch(model, factor=10):
    def sites():
        for prefix, module in modules_of(model):
            if isinstance(module, Layer):
                name = f"{prefix}forward"
                known_digest(name, type(module), "forward", [digest(Layer.forward)])
                yield Site(name, module, "forward", scaled, {"factor": factor})

    return install(sites(), wanted="Layer")


def negating_hook(module):
    inner = module.forward
    module.forward = lambda x: -inner(x)


@pytest.fixture
def model():
    return nn.Sequential(Layer(), Layer())


def test_the_handle(model):
    keys, signature = list(model.state_dict()), inspect.signature(model[0].forward)
    handle = patch(model)
    assert handle.replaced == ("0.forward", "1.forward")
    assert (model(ONE), model[1](x=ONE)) == (100, 10)
    assert list(model.state_dict()) == keys
    assert inspect.signature(model[0].forward) == signature
    assert Layer()(ONE) == 2
    assert repr(handle) == "Patch(2 replaced, 3 calls)"
    handle.undo()
    assert (model(ONE), handle.replaced) == (3, ())
    assert handle.calls == {"0.forward": 1, "1.forward": 2}
    assert vars(model[0]).keys() == vars(Layer()).keys()


def test_repeating_is_harmless(model):
    first, second = patch(model), patch(model)
    assert model(ONE) == 100
    assert first.calls == second.calls == {"0.forward": 1, "1.forward": 1}
    with pytest.raises(PatchError, match=r"0\.forward is already patched, with {'factor': 10}"):
        patch(model, factor=2)
    second.undo()
    assert (model(ONE), first.replaced) == (3, ())
    with patch(model, factor=2):
        first.undo()
        assert model(ONE) == 4
    assert model(ONE) == 3


def test_a_patch_that_raises_changes_nothing(model):
    class Newer(Layer):
        def forward(self, x):
            return x - self.weight

    with pytest.raises(PatchError, match=r"2\.forward has an unknown layout: .*Newer\.forward"):
        patch(nn.Sequential(*model, Newer()))
    negating_hook(model[1])
    with pytest.raises(PatchError, match=r"1\.forward is already wrapped"):
        patch(model)
    assert model(ONE) == -3
    with pytest.raises(PatchError, match="nothing to replace: found no Layer"):
        patch(nn.ReLU())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("model")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_independent(duplicate):
    model = nn.Linear(1, 1)
    with install([Site("forward", model, "forward", operator.is_, {})], wanted="") as handle:
        twin = duplicate(model)
        assert (twin(twin), twin(model), handle.calls) == (True, False, {"forward": 0})
    assert twin(twin) is True
    install([Site("forward", twin, "forward", operator.is_, {})], wanted="").undo()
    assert twin(ONE) == model(ONE)


def test_a_later_hook_stays_through_a_repeat_and_undo(model):
    handle = patch(model)
    negating_hook(model[1])
    assert patch(model).replaced == handle.replaced
    assert model(ONE) == -100
    handle.undo()
    assert model(ONE) == -3


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerates_kind_of_hook(model, hook_first):
    def hook(module):
        module._hf_hook, module._old_forward = object(), module.forward
        module.forward = lambda x: -module._old_forward(x)

    for step in (lambda: hook(model[1]), lambda: patch(model))[:: 1 if hook_first else -1]:
        step()
    with patch(model):
        assert model(ONE) == -100
    assert model(ONE) == -3
    with patch(model, factor=2):
        assert model(ONE) == -4


@pytest.fixture
def python_module(monkeypatch):
    def make(name, source):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        exec(source, vars(sys.modules[name]))
        return sys.modules[name]

    return make


def product(a, b):
    return a * b


def test_a_function_is_replaced_wherever_it_was_imported(python_module):
    library = python_module("library", "def combine(a, b): return a + b")
    original = library.combine
    earlier = python_module("earlier", "from library import combine as alias")
    with install([function_site("library", "combine", product)], wanted="") as handle:
        later = python_module("later", "from library import combine")
        held = library.combine
        assert (held(3, 4), earlier.alias(3, 4), later.combine(3, b=4)) == (12, 12, 12)
        again = install([function_site("library", "combine", product)], wanted="")
        assert handle.calls == again.calls == {"library.combine": 3}
    assert library.combine is earlier.alias is later.combine is original
    assert held(3, 4) == 7


def test_a_classs_own_and_inherited_methods(python_module):
    source = """
class Base:
    apply = classmethod(lambda cls, *args: cls().forward(*args))
class Sum(Base):
    def forward(self, a, b): return a + b
"""
    library = python_module("library", source)
    before = dict(vars(library.Sum))
    with install([function_site("library", "Sum.forward", product)], wanted=""):
        assert library.Sum().forward(3, 4) == 12
    site = function_site("library", "Sum.apply", product, declared_by="Sum.forward")
    with install([site], wanted=""):
        assert (library.Sum.apply(3, 4), library.Sum().forward(3, 4)) == (12, 7)
    assert vars(library.Sum) == before


def test_an_unknown_function(python_module):
    python_module("library", "def combine(a, b, scale): return scale * (a + b)")
    with pytest.raises(PatchError, match=r"library\.combine has an unknown layout: .*'scale'"):
        function_site("library", "combine", product)
    with pytest.raises(PatchError, match="library has an unknown layout: it has no join"):
        function_site("library", "join", product)


def test_compiled_code_follows_the_patch_without_breaks_or_recompiles(model):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(lambda x: model(x), backend=counter, fullgraph=True)
    assert compiled(ONE) == 3
    with patch(model) as handle:
        for _ in range(3):
            assert compiled(ONE) == model(ONE) == 100
        assert counter.frame_count == 2
        assert handle.calls == {"0.forward": 3, "1.forward": 3}
    assert compiled(ONE) == 3


def test_layers_compiled_one_by_one_share_a_graph(model):
    torch.compiler.reset()
    counter = CompileCounter()
    patch(model)
    for layer in model:
        layer.compile(backend=counter, fullgraph=True)
    with torch.no_grad():
        assert (model(ONE), counter.frame_count) == (100, 1)


def test_a_digest_sees_only_what_runs():
    def plain(x, y=1):
        return x + y

    @functools.cache
    def dressed(x: int, y: int = 1) -> int:
        """A docstring."""
        return x + y  # a comment

    def other_default(x, y=2):
        return x + y

    assert digest(plain) == digest(dressed) != digest(other_default)
    assert digest(len) == digest(None) == digest(lambda: 0) == "no source"
