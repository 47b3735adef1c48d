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
    compose,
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


@pytest.mark.parametrize("order", [1, -1])
def test_a_patch_stays_until_its_last_handle_is_undone(model, order):
    first, last = [patch(model), patch(model)][::order]
    assert model(ONE) == 100
    assert first.calls == last.calls == {"0.forward": 1, "1.forward": 1}
    with pytest.raises(PatchError, match=r"0\.forward is already patched, with {'factor': 10}"):
        patch(model, factor=2)
    first.undo()
    first.undo()
    assert (model(ONE), first.replaced, last.replaced) == (100, (), ("0.forward", "1.forward"))
    last.undo()
    assert (model(ONE), last.replaced) == (3, ())
    with patch(model, factor=2):
        last.undo()
        assert (model(ONE), last.replaced) == (4, ())
    assert model(ONE) == 3


def test_a_block_leaves_what_it_found(model):
    patch(model[0])
    with patch(model):
        assert model(ONE) == 100
    assert model(ONE) == 11


def test_composed_patches_are_all_or_none(model):
    parts = [functools.partial(patch, layer) for layer in model]
    outer = patch(model[0])
    with pytest.raises(PatchError, match="nothing to replace"):
        compose(*parts, functools.partial(patch, nn.ReLU()))
    assert model(ONE) == 11
    with compose(*parts, parts[1]) as handle:
        outer.undo()
        assert (model(ONE), handle.calls) == (100, {"forward": 2, "forward (2)": 1})
    assert model(ONE) == 3


def test_two_sites_that_disagree_on_one_method(model):
    sites = [Site(str(n), model[0], "forward", scaled, {"factor": n}) for n in (2, 3)]
    with pytest.raises(PatchError, match=r"3 is already patched, with {'factor': 2}"):
        install(sites, wanted="")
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
    with install([Site("forward", twin, "forward", operator.is_, {})], wanted=""):
        assert twin.forward.__name__ == "forward"
    assert twin(twin) is True
    install([Site("forward", twin, "forward", operator.is_, {})], wanted="").undo()
    assert twin(ONE) == model(ONE)


class Negating:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.run(x)

    def run(self, x):
        return -self.inner(x)


def hook_on_the_module(module):
    module.kept = module.forward
    module.forward = types.MethodType(lambda self, x: -self.kept(x), module)


def hook_in_a_global(module):
    module.forward = eval("lambda x: -inner(x)", {"inner": module.forward})


def accelerates_hook(module):
    module._hf_hook, module._old_forward = object(), module.forward
    module.forward = functools.wraps(module.forward)(lambda x: -module._old_forward(x))


@pytest.mark.parametrize(
    "hook",
    [
        negating_hook,
        hook_on_the_module,
        hook_in_a_global,
        accelerates_hook,
        lambda module: setattr(module, "forward", Negating(functools.cache(module.forward))),
        lambda module: setattr(module, "forward", functools.partial(Negating(module.forward).run)),
    ],
)
def test_a_later_hook_stays_through_a_repeat_and_undo(model, hook):
    with patch(model) as handle:
        hook(model[1])
        with patch(model) as again:
            assert again.replaced == handle.replaced == ("0.forward", "1.forward")
        assert model(ONE) == -100
    assert model(ONE) == -3


def test_a_patch_goes_inside_accelerates_hook(model):
    accelerates_hook(model[1])
    with patch(model) as handle:
        assert model(ONE) == -100
        model[1]._old_forward = torch.zeros_like
        assert handle.replaced == ("0.forward",)
        with patch(model):
            assert (model(ONE), len(handle.replaced)) == (-100, 2)
    assert model(ONE) == 0


@pytest.mark.parametrize(
    ("overwrite", "unpatched"),
    [
        (lambda layer: delattr(layer, "forward"), 2),
        (lambda layer: setattr(layer, "forward", types.MethodType(Layer.forward, layer)), 2),
        (lambda layer: setattr(layer, "forward", lambda x: x - layer.weight), 0),
        (lambda layer: setattr(layer, "forward", functools.wraps(layer.forward)(lambda x: x)), 1),
    ],
)
def test_an_overwritten_method_isnt_claimed_and_is_restored(overwrite, unpatched):
    layer = Layer()
    with patch(layer) as handle:
        overwrite(layer)
        assert (layer(ONE), handle.replaced) == (unpatched, ())
        patch(layer).undo()
        assert (layer(ONE), handle.replaced) == (10, ("forward",))
    assert layer(ONE) == unpatched


class Kernelized(Layer):
    kernel_layer_name = "Layer"


@pytest.mark.parametrize("kernel_first", [False, True])
def test_a_patch_outlasts_the_kernels_library(kernel_first):
    import kernels

    def use_a_hub_kernel():  # as `kernelize` does where the Hub has one
        for layer in model.modules():
            if layer is not model:
                layer.forward, layer._kernel_repo = types.MethodType(lambda _, x: -x, layer), "repo"

    model = nn.Sequential(Kernelized())
    if kernel_first:
        use_a_hub_kernel()
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: model(x) * next(model.parameters()), backend="eager", fullgraph=True
    )
    with patch(model) as handle:
        for each in (model, copy.deepcopy(model)):
            kernels.kernelize(each, mode=kernels.Mode.TRAINING, device="cuda")
            assert each(ONE) == 10
        use_a_hub_kernel()
        assert (model(ONE), compiled(ONE), handle.replaced) == (10, 10, ("0.forward",))
    assert model(ONE) == -1
    assert vars(model[0]).keys() - vars(Layer()).keys() == {"forward", "_kernel_repo"}


def test_a_patch_outlasts_a_kernel_that_kernelize_loads():
    import kernels

    class Kernel(nn.Module):
        def forward(self, x):
            return -x

    class Repository:
        def load(self):
            return Kernel

    patched, control = Kernelized(), Kernelized()
    with patch(patched), kernels.use_kernel_mapping({"Layer": {"mps": Repository()}}):
        for layer in (patched, control):
            kernels.kernelize(layer, mode=kernels.Mode.INFERENCE, device="mps")
        assert (patched(ONE), control(ONE)) == (10, -1)
    assert patched(ONE) == -1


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
    assert (library.combine(3, 4), handle.replaced) == (12, ())
    again.undo()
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


@pytest.mark.parametrize("path", ["combine", "Sum.combine"])
def test_an_overwritten_function_isnt_claimed_and_is_restored(python_module, path):
    source = "def combine(a, b): return a + b\nclass Sum:\n def combine(a, b): return a + b"
    library = python_module("library", source)
    owner = library if path == "combine" else library.Sum

    def patch():
        return install([function_site("library", path, product)], wanted="")

    with patch() as handle:
        ours = owner.combine
        owner.combine = lambda *args: -ours(*args)
        patch().undo()
        assert (owner.combine(3, 4), handle.replaced) == (-12, (f"library.{path}",))
        for overwrite in (delattr, lambda *where: setattr(*where, max)):
            overwrite(owner, "combine")
            assert handle.replaced == ()
            patch().undo()
            assert (owner.combine(3, 4), handle.replaced) == (12, (f"library.{path}",))
    assert owner.combine is max


def test_a_replacement_has_the_originals_names(python_module, model):
    library = python_module("library", "def combine(a, b):\n 'Adds.'\n return a + b")
    originals = library.combine, model[0].forward
    with install([function_site("library", "combine", product)], wanted=""), patch(model):
        for original, ours in zip(originals, (library.combine, model[0].forward), strict=True):
            decorated = functools.wraps(ours)(lambda: None)
            for name in ("__name__", "__qualname__", "__doc__", "__module__"):
                assert getattr(decorated, name) == getattr(ours, name) == getattr(original, name)
        ours, pickled = library.combine, pickle.dumps(library.combine)
        assert pickle.loads(pickled) is copy.deepcopy(ours) is ours
    assert pickle.loads(pickled) is originals[0]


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
