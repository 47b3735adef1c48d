"""GDN's fused backward kernel gives the bits of the backward scan and dqkg."""

import math

import pytest
import torch

from samebits.core import fast_path, use_backend
from samebits.core.testing import assert_same_bits, normal
from samebits.linattn import gdn
from samebits.linattn.samples import TOKEN_INPUTS, sample

pytestmark = pytest.mark.gpu

DIMS = (128, 128)


@pytest.fixture(autouse=True)
def on_cuda():
    with use_backend("cuda"):
        yield


@pytest.fixture
def compare(run, monkeypatch):
    """Runs a call each way, with the other way's function removed."""

    def both_ways(inputs, upstream=None):
        results = []
        for fused, other in ((True, "_scan_then_dqkg"), (False, "_fused_backward")):
            with monkeypatch.context() as patch:
                module = "samebits.linattn.cuda.backward"
                patch.setattr(f"{module}._fusing_pays", lambda call, fused=fused: fused)
                patch.delattr(f"{module}.{other}")
                fast_path.forget()
                results.append(run.both("gdn", inputs, upstream))
        for name, expected in results[1].items():
            assert_same_bits(results[0][name], expected, label=name)
        return results[0]

    return both_ways


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "fused"), [((2, 2), False), ((1, 2), True)], ids=str)
def test_fused_backward_through_both_stages_twice(heads, fused, compare):
    compare(sample("gdn", (1, 259), heads=heads, dims=DIMS, fused=fused, states=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("heads", [(3, 3), (2, 4), (2, 6), (1, 4), (1, 7), (1, 8)], ids=str)
def test_fused_backward_of_packed_sequences_and_padding(heads, fused, dtype, compare):
    lengths = [65, 0, 1, 322, 64, 17, 128, 5]
    inputs = sample("gdn", lengths, heads=heads, dims=DIMS, dtype=dtype, fused=fused, states=True)
    inputs["cu_seqlens"][-1] -= 3
    compare(inputs)


@pytest.mark.parametrize("save_states", [False, True])
def test_fused_backward_of_strided_tensors(save_states, run, compare):
    inputs = run.moved(sample("gdn", (3, 200), heads=(2, 4), dims=DIMS, fused=True))
    for name in inputs.keys() & TOKEN_INPUTS:
        inputs[name] = inputs[name].transpose(0, 2).contiguous().transpose(0, 2)
    one_row = normal((128,), 5, dtype=torch.bfloat16).to(run.device)
    compare(inputs | {"save_states": save_states}, [one_row.expand(inputs["v"].shape)])


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "upstream"])
@pytest.mark.parametrize("token", [3, 69])
def test_fused_backward_spreads_an_overflow_no_further(name, token, compare):
    inputs = sample("gdn", (2, 70), heads=(2, 2), dims=DIMS, states=True)
    upstream = [normal(inputs[like].shape, 1) for like in ("v", "initial_state")]
    spoiled = upstream[0] if name == "upstream" else inputs[name][..., None]
    spoiled[0, token, 0, 0] = -math.inf
    results = compare(inputs, upstream)
    assert results["k"][1].isfinite().all()


def test_fused_backward_of_malformed_offsets_is_nan(compare):
    inputs = sample("gdn", [70, 70], heads=(1, 2), dims=DIMS, states=True)
    inputs["cu_seqlens"][1] = 200
    assert all(grad.isnan().all() for grad in compare(inputs).values())


@pytest.mark.parametrize("key_heads", [32, 16])
def test_a_full_gpu_keeps_only_the_states_for_backward(key_heads, run):
    sequences = torch.cuda.get_device_properties(run.device).multi_processor_count // 32
    inputs = run.moved(sample("gdn", (1, 512), heads=(key_heads, 32), dims=DIMS))
    leaves = {name: torch.cat([x] * sequences).requires_grad_() for name, x in inputs.items()}
    output = gdn(**leaves).output
    torch.cuda.reset_peak_memory_stats(run.device)
    before = torch.cuda.memory_allocated(run.device)
    grads = torch.autograd.grad(output, list(leaves.values()), output)
    scratch = torch.cuda.max_memory_allocated(run.device) - before - sum(x.nbytes for x in grads)
    assert scratch < 3 * output.nbytes  # the states take 2, and v_new and their gradients 3 more
