"""The same mistake gets the same error from every operator's public functions."""

import importlib
import inspect

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor

from samebits import adaln, attention, linattn, logprob, matmul, moe, norm, sigma_h3, swiglu
from samebits.core.suite import installed_suites, tensors_of
from samebits.core.testing import assert_same_bits, normal


def floats(**shapes):
    return {name: normal(shape, seed) for seed, (name, shape) in enumerate(shapes.items())}


OFFSETS, IDS = torch.tensor([0, 2, 5]), torch.tensor([[0, 1, 1], [1, 0, 1]])
ROWS, TOKENS, HEADS, POOL = (3, 8), (2, 3, 8), (5, 2, 8), (3, 16, 2, 8)
PACKED = floats(q=HEADS, k=HEADS, v=HEADS) | {"cu_seqlens": OFFSETS}
POOLS = floats(key_pages=POOL, value_pages=POOL)
RULE = PACKED | floats(initial_state=(2, 2, 8, 8))
PER_ROW = {"mask": IDS.bool(), "temperature": IDS + 1.0}
SCORED = floats(logits=TOKENS) | {"targets": IDS} | PER_ROW
HEAD = floats(hidden=TOKENS, weight=(4, 8), bias=(4,))
SCORED_HEAD = HEAD | {"targets": IDS, "allowed": IDS[..., None]} | PER_ROW
STEP = {"schedule": sigma_h3.sigma_schedule(6, 3.0)} | floats(sample=ROWS, velocity=ROWS)
RESIDUAL = floats(residual=TOKENS, branch=TOKENS, gate=(2, 8))
CHOICES = IDS.T.contiguous()

# A valid call of each function. Its first tensor decides the device.
CALLS = {
    adaln.adaln: floats(x=TOKENS, modulation=(4, 24)) | {"index": IDS},
    adaln.modulate: floats(x=TOKENS, scale=(2, 8), shift=(2, 8), weight=(8,)),
    adaln.gated_residual: RESIDUAL,
    adaln.gated_residual_modulate: RESIDUAL | floats(scale=(2, 8)),
    attention.attention: PACKED | floats(sinks=(2,)),
    attention.paged_attention: floats(q=HEADS)
    | POOLS
    | {"block_table": IDS, "kv_lengths": OFFSETS[1:], "cu_seqlens": OFFSETS},
    attention.rope: floats(x=HEADS, cos=(5, 4), sin=(5, 4)),
    attention.write_kv: floats(k=HEADS, v=HEADS) | POOLS | {"slots": torch.arange(5)},
    linattn.gdn: RULE | floats(g=(5, 2), beta=(5, 2)),
    linattn.kda: RULE | floats(g=HEADS, beta=(5, 2)),
    linattn.gdn2: RULE | floats(g=HEADS, b=HEADS, w=HEADS),
    linattn.causal_conv1d: floats(x=(5, 8), weight=(8, 4), bias=(8,), state=(2, 8, 3))
    | {"cu_seqlens": OFFSETS, "slots": torch.arange(2), "has_initial_state": torch.zeros(2).bool()},
    logprob.selected_logprob: SCORED,
    logprob.token_stats: SCORED,
    logprob.logprob_and_entropy: SCORED,
    logprob.log_softmax: floats(logits=TOKENS) | PER_ROW,
    logprob.partial_stats: SCORED | {"vocab_offset": 0},
    logprob.project: HEAD,
    logprob.linear_logprob: SCORED_HEAD,
    logprob.linear_token_stats: SCORED_HEAD,
    logprob.sample: floats(logits=TOKENS) | {"seeds": IDS, "positions": IDS, "top_p": IDS / 2},
    matmul.linear: floats(x=ROWS, weight=(4, 8), bias=(4,)),
    matmul.grouped_linear: floats(x=(5, 8), weight=(2, 4, 8), bias=(2, 4)) | {"offsets": OFFSETS},
    moe.route: floats(logits=ROWS, bias=(8,)) | {"k": 2, "experts": CHOICES},
    moe.dispatch: floats(x=ROWS) | {"experts": CHOICES, "num_experts": 2},
    moe.combine: floats(rows=(6, 8), weights=(3, 2)) | {"order": torch.arange(6).view(3, 2).int()},
    norm.rms_norm: floats(x=ROWS, weight=(8,), bias=(8,)),
    norm.layer_norm: floats(x=ROWS, weight=(8,), bias=(8,)),
    norm.add_rms_norm: floats(x=ROWS, residual=ROWS, weight=(8,)),
    norm.gated_rms_norm: floats(x=ROWS, gate=ROWS, weight=(8,)),
    sigma_h3.step: STEP | {"index": IDS[0]},
    sigma_h3.scale_noise: floats(sample=ROWS, noise=ROWS) | {"timestep": IDS[0] / 2},
    sigma_h3.sde_step: STEP | floats(noise=ROWS) | {"index": 1, "kind": "cps", "noise_level": 0.5},
    sigma_h3.sigma_schedule: {"num_points": 5, "shift": 3.0},
    sigma_h3.sigma_schedules: {"num_points": 5},
    swiglu.silu: floats(x=ROWS),
    swiglu.swiglu: floats(gate=ROWS, up=ROWS),
    swiglu.packed_swiglu: floats(gate_up=ROWS),
}
# These serve a DTensor as their first argument, and have tests of that.
SHARDED = (logprob.selected_logprob, logprob.token_stats, logprob.logprob_and_entropy)


def tensors(function):
    return {name: x for name, x in CALLS[function].items() if isinstance(x, Tensor)}


def options(function, *kinds):
    """The arguments that have a value of one of these types, given or by default."""
    parameters = inspect.signature(function).parameters
    values = {name: each.default for name, each in parameters.items()} | CALLS[function]
    return {name: x for name, x in values.items() if type(x) in kinds}


def each_function(has):
    functions = [function for function in CALLS if has(function)]
    return pytest.mark.parametrize("function", functions, ids=lambda x: x.__name__)


def takes(name):
    return lambda function: name in inspect.signature(function).parameters


def assert_raises(kind, message, function, **changes):
    with pytest.raises(kind, match=f"^{message}"):
        function(**CALLS[function] | changes)


@pytest.fixture(scope="module")
def mesh():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    torch.distributed.destroy_process_group()


def test_every_function_that_runs_a_backend_is_here():
    names = {".".join(suite.operator.package.split(".")[:2]) for suite in installed_suites()}
    public = [getattr(x, name) for x in map(importlib.import_module, names) for name in x.__all__]
    assert set(filter(takes("backend"), filter(inspect.isfunction, public))) == set(CALLS)


@each_function(tensors)
def test_a_tensor_of_the_wrong_kind(function):
    for at, (name, x) in enumerate(tensors(function).items()):
        for message, bad in (
            ("be an? (tensor|number|integer), got ndarray", x.numpy()),
            ("be a dense tensor", x.to_sparse()),
            ("have dtype .* got torch.complex64", x.cfloat()),
        ):
            assert_raises(TypeError, f"{name} must {message}", function, **{name: bad})
        if at:
            assert_raises(ValueError, f"{name} must be on cpu", function, **{name: x.to("meta")})
            extra = {name: x.expand(2, 2, 2, *x.shape)}
            assert_raises(ValueError, f"({name} must|.* shape of {name})", function, **extra)


@each_function(lambda x: tensors(x) and not x.__module__.startswith("samebits.swiglu"))
def test_a_dtensor(function, mesh):
    for name, x in list(tensors(function).items())[function in SHARDED :]:
        message = f"{name} must be a plain tensor, got a DTensor: pass its full_tensor"
        assert_raises(TypeError, message, function, **{name: DTensor.from_local(x, mesh)})


@each_function(lambda x: options(x, bool, int, float))
def test_text_for_a_flag_or_a_number(function):
    """As a config file or a command line may leave it. "False" would be true."""
    for name, x in options(function, bool, int, float).items():
        accepted = {bool: "True or False", int: "an integer", float: "a number"}[type(x)]
        assert_raises(TypeError, f"{name} must be {accepted}, got", function, **{name: str(x)})


@each_function(lambda x: options(x, bool, int, float) and x is not attention.write_kv)
def test_numpy_scalars_act_as_pythons(function):
    scalars = {name: np.array(x)[()] for name, x in options(function, bool, int, float).items()}
    results = [function(**CALLS[function] | changes) for changes in (scalars, {})]
    assert_same_bits(*map(tensors_of, results))


@each_function(takes("out_dtype"))
@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_a_bad_out_dtype(kind, function):
    """Programs catch either: the operators haven't always agreed."""
    for bad in (torch.float64, "float32"):
        assert_raises(kind, f"out_dtype must be .* got {bad!r}", function, out_dtype=bad)


@each_function(lambda x: x in (logprob.logprob_and_entropy, moe.route, norm.add_rms_norm))
@pytest.mark.parametrize("container", [tuple, list])
def test_out_for_two_results(container, function):
    expected = function(**CALLS[function])
    out = container(torch.full_like(x, -1) for x in expected)
    function(**CALLS[function], out=out)
    assert_same_bits(out, tuple(expected))
    for kind in (TypeError, ValueError):
        assert_raises(kind, "out must be .*a tuple of 2, got one of 1", function, out=out[:1])


@each_function(lambda x: {"cu_seqlens", "offsets"} & CALLS[x].keys())
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 3], "never decrease, got 4 and then 3 at index 2"),
        ([0, -1, 5], "never decrease, got 0 and then -1 at index 1"),
        ([0, 6, 7], "end at or before the token count, 5, got 7"),
        ([[0, 2, 5]], r"be \[.*\]: where each \w+ starts, and then where the last one ends"),
    ],
    ids=["descending", "negative", "beyond", "batched"],
)
def test_bad_offsets_on_a_cpu(offsets, message, function):
    name = "offsets" if function is matmul.grouped_linear else "cu_seqlens"
    assert_raises(ValueError, f"{name} must {message}", function, **{name: torch.tensor(offsets)})
