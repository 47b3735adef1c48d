"""FLA as an independent oracle, and the functions that stand in for its own."""

import importlib
import inspect
from functools import partial

import pytest
import torch
import triton

from samebits.core.testing import assert_same_bits
from samebits.linattn import fla, gdn, kda
from samebits.linattn.samples import sample

NAMES = {"gdn": "gated_delta_rule", "kda": "kda", "gdn2": "gdn2"}
FORMS = ("chunk", "fused_recurrent")

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")


def theirs(rule, module, prefix=None):
    found = importlib.import_module(f"fla.ops.{NAMES[rule]}.{module}")
    return getattr(found, f"{prefix or module}_{NAMES[rule]}")


def ours(rule, form):
    return getattr(fla, f"{form}_{NAMES[rule]}")


def k_major(inputs):
    return inputs | {"initial_state": inputs["initial_state"].mT.contiguous()}


@pytest.mark.peers
def test_the_reference_matches_flas_naive_recurrence(rule, run):
    inputs = sample(rule, (2, 70), heads=(2, 2), dims=(32, 48), dtype=torch.float32, states=True)
    expected = run.both(theirs(rule, "naive", "naive_recurrent"), k_major(inputs))
    results = run.both(ours(rule, "chunk"), k_major(inputs), backend="reference")
    run.assert_close(results, expected, 2e-6)


@pytest.mark.gpu
@pytest.mark.peers
def test_the_error_is_at_most_one_and_a_half_times_flas(rule, kernels, run, monkeypatch):
    # FLA's first configurations are as accurate as the rest, and tuning takes minutes.
    monkeypatch.setattr(triton.runtime.Autotuner, "prune_configs", lambda self, _: self.configs[:1])
    monkeypatch.setattr(triton.runtime.Autotuner, "_bench", lambda *_, **__: [0.0])
    inputs = sample(rule, (2, 300), heads=(2, 2), dims=(128, 128), states=True)
    exact, results = run.exact(inputs), run.both(rule, inputs)
    peer = partial(theirs(rule, "chunk"), state_v_first=True)
    if rule == "gdn":  # FLA refuses this backward on Hopper with Triton 3.4 to 3.7.0
        found = dict(zip(("output", "final_state"), peer(**run.moved(inputs)), strict=True))
    else:
        found = run.both(peer, inputs)
    ratios = {
        n: float((results[n] - exact[n]).norm() / (x - exact[n]).norm()) for n, x in found.items()
    }
    assert max(ratios.values()) <= 1.5, ratios


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.peers
def test_the_signatures_are_flas(rule, form):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(ours(rule, form)) == parameters(theirs(rule, form))


@pytest.mark.parametrize("form", FORMS)
def test_both_forms_and_layouts_have_our_bits(rule, form, run):
    inputs = run.moved(sample(rule, [5, 2], heads=(1, 2), dims=(32, 48), fused=True, states=True))
    inputs["backend"] = "reference"
    output, state, _ = run.forward(rule, inputs)
    function = ours(rule, form)
    assert_same_bits(function(**inputs, state_v_first=True), (output, state))
    assert_same_bits(function(**inputs, transpose_state_layout=True), (output, state))
    results = function(**k_major(inputs))
    assert_same_bits(results, (output, state.mT))
    assert results[1].is_contiguous()
    assert function(**k_major(inputs) | {"output_final_state": False})[1] is None


@pytest.mark.parametrize(("lengths", "shape"), [((2, 65), (2, 2)), ([65, 0, 3], (1, 3))], ids=str)
def test_intermediate_states(lengths, shape):
    inputs = sample("gdn", lengths, dims=(32, 48), states=True)
    *_, states = fla.chunk_gated_delta_rule(**k_major(inputs), return_intermediate_states=True)
    expected = gdn(**inputs, checkpoint_every=64).checkpoints.states[: shape[0] * shape[1]]
    assert_same_bits(states, expected.mT.unflatten(0, shape).bfloat16())


def test_the_recurrent_forms_optional_gates():
    inputs = sample("kda", (1, 6))
    q, k, v, gk, beta = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
    function, g = partial(fla.fused_recurrent_gated_delta_rule, q, k, v), gk[..., 0]
    assert_same_bits(function()[0], gdn(q, k, v, 0 * g, torch.ones_like(g)).output)
    assert_same_bits(function(gk=gk, beta=beta)[0], kda(**inputs).output)
    assert_same_bits(function(g, gk, beta=beta)[0], kda(q, k, v, gk + g[..., None], beta).output)


def test_hints_and_unused_gate_options_change_nothing():
    inputs = sample("kda", [4, 2])
    hints = {"cu_seqlens_cpu": inputs["cu_seqlens"], "use_graph": True, "max_num_seqs": 2}
    hints |= {"safe_gate": True, "lower_bound": -5.0, "chunk_size": 64, "disable_recompute": True}
    assert_same_bits(fla.chunk_kda(**inputs, **hints), fla.chunk_kda(**inputs))


@pytest.mark.parametrize("size", [16, 32])
def test_flas_other_chunk_sizes_change_nothing(rule, size):
    inputs, function = sample(rule, (1, 40), dims=(8, 8)), ours(rule, "chunk")
    assert_same_bits(function(**inputs, chunk_size=size), function(**inputs))


@pytest.mark.parametrize("form", FORMS)
def test_gate_parameters_of_any_shape(rule, form, run):
    inputs, function = sample(rule, (1, 5), heads=(2, 2), fused=True), ours(rule, form)
    shaped = {name: inputs[name].view(1, 1, 2, -1) for name in ("A_log", "dt_bias")}
    expected = run.both(function, inputs)
    expected |= {name: expected[name].view(x.shape) for name, x in shaped.items()}
    assert_same_bits(run.both(function, inputs | shaped), expected)
    with pytest.raises(ValueError, match="A_log must have shape"):
        function(**inputs | {"A_log": torch.zeros(1, 1, 3, 1)})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "dtypes",
    [
        {"q": torch.float32, "k": torch.float32},  # as a norm under autocast leaves them
        {"v": torch.float32},
        {"k": torch.float16},
    ],
    ids=str,
)
def test_mixed_dtypes_are_not_rounded_and_the_output_has_flas(rule, form, dtypes):
    inputs, function = sample(rule, (1, 5), dtype=torch.float32), ours(rule, form)
    mixed = {name: inputs[name].to(dtypes.get(name, torch.bfloat16)) for name in "qkv"}
    expected = function(**inputs | {name: x.float() for name, x in mixed.items()})[0]
    dtype = mixed["q" if form == "chunk" else "v"].dtype
    assert_same_bits(function(**inputs | mixed)[0], expected.to(dtype))
    with pytest.raises(TypeError, match="v must"):
        function(**inputs | {"v": inputs["v"].long()})


def test_a_compiled_call_has_the_same_bits():
    inputs = k_major(sample("gdn", (1, 4), states=True))
    compiled = torch.compile(fla.chunk_gated_delta_rule, fullgraph=True, backend="eager")
    assert_same_bits(compiled(**inputs), fla.chunk_gated_delta_rule(**inputs))


@pytest.mark.parametrize(
    ("form", "options", "error"),
    [
        ("chunk", {"cp_context": object()}, NotImplementedError),
        ("chunk", {"chunk_size": 48}, ValueError),
        ("chunk", {"chunk_size": 32, "return_intermediate_states": True}, ValueError),
        ("chunk", {"head_first": True}, TypeError),
        ("fused_recurrent", {"gv": torch.zeros(1, 2, 1, 32)}, NotImplementedError),
        ("fused_recurrent", {"inplace_final_state": True}, TypeError),
        ("fused_recurrent", {"use_gate_in_kernel": True, "g": None}, ValueError),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(form, options, error):
    with pytest.raises(error, match=next(iter(options))):
        ours("gdn", form)(**sample("gdn", (1, 2)) | options)


def test_a_state_in_the_other_layout_is_named():
    with pytest.raises(ValueError, match=r"\[32, 48\], unless state_v_first; got \[1, 1, 48, 32\]"):
        fla.chunk_gated_delta_rule(**sample("gdn", (1, 2), dims=(32, 48), states=True))
