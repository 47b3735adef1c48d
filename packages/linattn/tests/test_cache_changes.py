"""A cache changes once, where it is told to, or not at all."""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from samebits.core.testing import assert_same_bits
from samebits.linattn import gdn, slots
from samebits.linattn.samples import cache_for, sample


def filled(run, count=3):
    inputs = run.moved(sample("gdn", (count, 2), heads=(1, 1), dims=(8, 8)))
    cache = cache_for("gdn", count, inputs)
    gdn(**inputs, cache=cache)
    return inputs, cache


def contents(cache):
    return {name: x for name, x in cache.state_dict().items() if torch.is_tensor(x)}


def compiled(function, device):
    torch.compiler.reset()
    compiler = "aot_eager" if device.type == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, backend=compiler)


CHANGES = {
    "append": lambda cache, inputs: gdn(**inputs, cache=cache),
    "reset": lambda cache, inputs: cache.reset(),
    "copy": lambda cache, inputs: cache.copy(0, 1),
    "load": lambda cache, inputs: cache.load([1], cache.read([0])),
    "load_state_dict": lambda cache, inputs: cache.load_state_dict(cache.state_dict()),
}


def assert_a_rerun_is_refused(change, reentrant, run):
    inputs, cache = filled(run)

    def block(x):
        change(cache, inputs)
        return x.sin()

    loss = checkpoint(
        block, torch.ones((), device=run.device).requires_grad_(), use_reentrant=reentrant
    )
    gdn(**inputs, cache=cache)
    before = contents(cache)
    with pytest.raises(RuntimeError, match="cache can't be changed during a backward pass"):
        loss.backward()
    assert_same_bits(contents(cache), before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_checkpointing_repeats_no_change(change, reentrant, run):
    assert_a_rerun_is_refused(change, reentrant, run)


@pytest.mark.parametrize("name", ["append", "reset"])
def test_nor_does_it_in_a_compiled_function(name, run):
    assert_a_rerun_is_refused(compiled(CHANGES[name], run.device), False, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_read_a_cache_and_change_its_own(reentrant, run):
    inputs, cache = filled(run)

    def block(x):
        return (x * gdn(**inputs, cache=copy.deepcopy(cache)).output.sum()).sin() * cache.read()

    def gradient(function):
        leaf = torch.ones((), device=run.device).requires_grad_()
        function(leaf).sum().backward()
        return leaf.grad

    rerun = partial(checkpoint, block, use_reentrant=reentrant)
    assert_same_bits(gradient(rerun), gradient(block))


def test_but_a_checkpoint_inside_it_may_not_change_that_cache_again(run):
    inputs, cache = filled(run)
    lengths = []

    def inner(x, own):
        with suppress(RuntimeError):  # an error that leaves a checkpoint leaves its hooks on
            gdn(**inputs, cache=own)
        lengths.append(int(own.lengths[0]))
        return x.sin()

    def outer(x):
        return checkpoint(inner, x, copy.deepcopy(cache), use_reentrant=False).sin()

    leaf = torch.ones((), device=run.device).requires_grad_()
    checkpoint(outer, leaf, use_reentrant=False).backward()
    assert lengths == [4, 4, 4]


def test_a_refused_tangent_changes_nothing(run):
    inputs, cache = filled(run)
    before = contents(cache)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gdn(**inputs | {"v": forward_ad.make_dual(inputs["v"], inputs["v"])}, cache=cache)
    assert_same_bits(contents(cache), before)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "chosen", [[], [-1], [3, -2, 2**40], [-1, 2, 3], [0, -1, 2], [5, 1, -1]], ids=str
)
def test_the_methods_touch_only_the_slots_in_range(chosen, run, monkeypatch):
    monkeypatch.setattr(slots, "check_slot_values", lambda *_, **__: None)  # as on a GPU
    _, start = filled(run)
    index = torch.tensor(chosen, dtype=torch.int64, device=run.device)
    kept = [(at, slot) for at, slot in enumerate(chosen) if 0 <= slot < 3]
    others = torch.arange(len(chosen), device=run.device).flip(0)
    states = torch.randn(len(chosen), 1, 8, 8, device=run.device)

    def check(method, *arguments, writes):
        cache, expected = copy.deepcopy(start), contents(start)
        getattr(cache, method)(*arguments)
        for slot, values in writes:
            for name, value in values.items():
                expected[name][slot] = value
        assert_same_bits(contents(cache), expected, label=method)

    def held_in(slot):
        return {name: pool[slot] for name, pool in contents(start).items()}

    check("reset", index, writes=[(slot, {"states": 0, "lengths": 0}) for _, slot in kept])
    loads = [(slot, {"states": states[at], "lengths": 0}) for at, slot in kept]
    check("load", index, states, writes=loads)
    check("copy", others, index, writes=[(slot, held_in(others[at])) for at, slot in kept])
    check("copy", index, others, writes=[(others[at], held_in(slot)) for at, slot in kept])


def test_a_compiled_call_takes_parameters_and_its_backward_raises(run):
    inputs, cache = filled(run)
    twin, rates = copy.deepcopy(cache), torch.nn.Parameter(torch.zeros(1, device=run.device))

    def step(cache):
        return gdn(**inputs, A_log=rates, use_gate_in_kernel=True, cache=cache).output

    output = compiled(step, run.device)(cache)
    assert_same_bits(output, step(twin))
    with pytest.raises(RuntimeError, match="cached_gdn has no gradient"):
        output.sum().backward()
    assert_same_bits(contents(cache), contents(twin))


def rearrange(cache, first, second):
    cache.copy(first, second)
    cache.load(first, cache.read(second) * 2)
    cache.reset(second[1:])
    cache.copy(0, [3])
    return cache.read()


def test_the_methods_compile_whole(run):
    _, cache = filled(run, 4)
    twin, step = copy.deepcopy(cache), compiled(rearrange, run.device)
    first, second = torch.tensor([[0, -1, 1], [2, 0, 1]], device=run.device)
    assert_same_bits(step(cache, first, second), rearrange(twin, first, second))
    assert_same_bits(contents(cache), contents(twin))


def test_a_compiled_method_still_checks_a_cpus_slots():
    cache = cache_for("gdn", 2, sample("gdn", (1, 1)))
    with pytest.raises(ValueError, match=r"slots must be in \[0, 2\)"):
        compiled(cache.reset, cache.device)(torch.tensor([2]))


@pytest.mark.gpu
def test_the_methods_capture_in_a_graph(kernels, run):
    _, cache = filled(run)
    twin = copy.deepcopy(cache)
    first, second = torch.tensor([[0, -1], [2, 1]], device=run.device)
    states = torch.randn(2, 1, 8, 8, device=run.device)

    def change(cache):
        cache.copy(first, second)
        cache.load(first, states)
        cache.reset(second[1:])

    change(twin)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        change(cache)
    graph.replay()
    assert_same_bits(contents(cache), contents(twin))
