"""One random trial for each operator. Each asserts equal bits between two ways to the same result.

Feature sizes that Triton compiles for come from short lists. Everything else is drawn freely.
"""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor

from samebits import adaln, attention, linattn, logprob, matmul, moe, norm, sigma_h3, swiglu
from samebits.attention import samples as paging
from samebits.core.arguments import FLOATS
from samebits.core.suite import Inputs, tensors_of
from samebits.core.testing import assert_same_bits
from samebits.linattn import samples

HALVES = (torch.bfloat16, torch.float16)


class Draw(random.Random):
    """Seeded choices and tensors, for one trial on one kernel backend."""

    def __init__(self, seed: int, backend: str, device: torch.device) -> None:
        super().__init__(seed)
        self.backend, self.device = backend, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def size(self, most: int) -> int:
        """Small sizes are as likely as large ones, and half are rounded up to whole vectors."""
        size = round((most if self.device.type == "cuda" else most**0.5) ** self.random())
        return size + -size % self.choice((1, 8))

    def cuts(self, length: int) -> list[tuple[int, int]]:
        inner = [self.randint(0, length) for _ in range(self.randint(1, 4))]
        return list(pairwise([0, *sorted(inner), length]))

    def floats(self, dtype: torch.dtype, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=self.device) * std).to(dtype)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def view(self, x: Any) -> Any:
        """The same values at some offset and with gaps, among NaNs."""
        if not (isinstance(x, Tensor) and x.is_floating_point()) or self.random() < 0.3:
            return x
        gaps = [self.choice((0, 1, 8)) for _ in x.shape]
        room = x.new_full([size + gap for size, gap in zip(x.shape, gaps, strict=True)], torch.nan)
        return room[tuple(slice(gap, None) for gap in gaps)].copy_(x)


def _with_gradients(function: Callable[..., Any], inputs: Inputs, backend: str) -> Inputs:
    """Each output is its own upstream gradient, so a sample's depends on that sample alone."""
    floats = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: x.detach().requires_grad_() for name, x in floats.items()}
    outputs = list(tensors_of(function(**inputs | leaves, backend=backend)))
    used = [x for x in outputs if x.requires_grad]
    upstream = [x.detach() for x in used]
    grads = torch.autograd.grad(used, [*leaves.values()], upstream, materialize_grads=True)
    named = {f"output {at}": x.detach() for at, x in enumerate(outputs)}
    return named | dict(zip(leaves, grads, strict=True))


def _assert_invariant(
    draw: Draw,
    function: Callable[..., Any],
    batched: Inputs,
    shared: Inputs | None = None,
    portable: bool = True,
) -> Inputs:
    """Views against their copies, on the reference if portable; then some samples alone."""
    inputs = batched | (shared or {})
    results = _with_gradients(function, {n: draw.view(x) for n, x in inputs.items()}, draw.backend)
    dense = _with_gradients(function, inputs, "reference" if portable else draw.backend)
    assert_same_bits(results, dense, label="views")
    count = len(next(iter(batched.values())))
    start = draw.randrange(count)
    rows = slice(start, draw.randint(start + 1, count))
    part = _with_gradients(
        function, inputs | {n: x[rows] for n, x in batched.items()}, draw.backend
    )
    for name in part.keys() - (shared or {}).keys():
        assert_same_bits(part[name], results[name][rows], label=f"{name} of samples {rows}")
    return results


def logprob_trial(draw: Draw) -> None:
    rows, width = draw.size(64), draw.size(100_000)
    logits = draw.floats(draw.choice(FLOATS), rows, width, std=draw.choice((0.1, 3, 100)))
    targets, temperature = draw.integers(width, rows), draw.choice((1.0, 0.7))
    batched = {"logits": logits, "targets": targets}
    whole = _assert_invariant(draw, logprob.token_stats, batched, {"temperature": temperature})
    shard = partial(logprob.partial_stats, temperature=temperature, backend=draw.backend)
    parts = [shard(logits[:, a:b], targets, vocab_offset=a) for a, b in draw.cuts(width)]
    merged = tensors_of(draw.choice(parts).merge([part.message for part in parts]))
    assert_same_bits(merged, [whole[f"output {at}"] for at in range(len(merged))], label="shards")


def sample_trial(draw: Draw) -> None:
    rows, width = draw.size(64), draw.size(200_000)
    logits = draw.floats(draw.choice(FLOATS), rows, width, std=draw.choice((0.1, 3, 100)))
    logits[:, draw.integers(width, draw.size(width)).clamp(min=1) % width] = -torch.inf
    inputs: dict[str, Any] = {
        "seeds": draw.integers(2**62, rows),
        "positions": draw.integers(2**20, rows),
    }
    options = {
        "temperature": (0.0, 0.7, 1.0, 1.5),
        "top_k": (0, 1, 50, draw.size(width)),
        "top_p": (1.0, 0.9, draw.random()),
        "min_p": (0.0, 0.0, draw.random() ** 8),
    }
    for name in draw.sample(list(options), draw.randint(0, 4)):
        choices = torch.tensor(options[name], device=draw.device)
        inputs[name] = choices[draw.integers(len(choices), rows)]
    whole = tensors_of(logprob.sample(draw.view(logits), **inputs, backend=draw.backend))
    start = draw.randrange(rows)
    for backend, part in (("reference", slice(None)), (draw.backend, slice(start, None))):
        some = {name: x[part] for name, x in inputs.items()}
        again = tensors_of(logprob.sample(logits[part], **some, backend=backend))
        assert_same_bits(again, [x[part] for x in whole], label=f"{backend} on {part}")


def linear_logprob_trial(draw: Draw) -> None:
    rows, width, depth = draw.size(600), draw.size(20_000), 8 * draw.size(64)
    hidden = draw.floats(torch.bfloat16, rows, depth)
    weight, targets = draw.floats(hidden.dtype, width, depth, std=0.1), draw.integers(width, rows)
    batched = {"hidden": hidden, "targets": targets}
    fused = _assert_invariant(draw, logprob.linear_logprob, batched, {"weight": weight}, False)
    logits = logprob.project(hidden, weight, backend=draw.backend)
    in_two_steps = logprob.selected_logprob(logits, targets, backend=draw.backend)
    assert_same_bits(in_two_steps, fused["output 0"], label="project")


def matmul_trial(draw: Draw) -> None:
    rows, width, depth = draw.size(3000), draw.size(3000), draw.size(2000)
    dtype = torch.bfloat16 if draw.backend == "triton" else draw.choice(FLOATS)
    groups, x = draw.cuts(rows), draw.floats(dtype, rows, depth)
    weight = draw.floats(dtype, len(groups), width, depth, std=depth**-0.5)
    bias = draw.floats(dtype, len(groups), width)
    if draw.random() < 0.5:
        weight = weight.mT.contiguous().mT
    offsets = torch.tensor([start for start, _ in groups] + [rows], device=draw.device)
    inputs = {"x": x, "weight": weight, "offsets": offsets, "bias": bias}
    grouped = _with_gradients(matmul.grouped_linear, inputs, draw.backend)

    expert = draw.choice([at for at, (start, stop) in enumerate(groups) if start < stop])
    own, shared = slice(*groups[expert]), {"weight": weight[expert], "bias": bias[expert]}
    alone = _assert_invariant(draw, matmul.linear, {"x": x[own]}, shared, portable=False)
    of_group = {name: x[expert if name in shared else own] for name, x in grouped.items()}
    assert_same_bits(of_group, alone, label="a group")
    columns = slice(*draw.choice(draw.cuts(width)))
    shard = matmul.linear(x[own], *(t[columns] for t in shared.values()), backend=draw.backend)
    assert_same_bits(shard, alone["output 0"][:, columns], label="a shard")


def swiglu_trial(draw: Draw) -> None:
    shape = (*(draw.size(24) for _ in range(draw.randint(1, 2))), draw.size(3000))
    gate, up = draw.floats(draw.choice(FLOATS), 2, *shape, std=draw.choice((1, 30)))
    if draw.random() < 0.5:
        _assert_invariant(draw, swiglu.swiglu, {"gate": gate, "up": up})
    else:
        options = {"interleaved": draw.random() < 0.5}
        _assert_invariant(
            draw, swiglu.packed_swiglu, {"gate_up": gate.repeat_interleave(2, -1)}, options
        )


def adaln_trial(draw: Draw) -> None:
    count, length = draw.randint(1, 3), draw.size(150)
    width = draw.choice((100, 3072)) if draw.backend == "triton" else draw.size(8000)
    dtype = torch.bfloat16 if draw.backend == "triton" else draw.choice(FLOATS)
    x, branch = draw.floats(dtype, 2, count, length, width)
    if draw.random() < 0.5:
        indexed = draw.random() < 0.3
        frames = [size for size in range(1, length + 1) if length % size == 0]
        rows = draw.randint(1, 5) if indexed else draw.choice((1, draw.choice(frames)))
        gate, scale, shift = draw.floats(dtype, count, rows, 3, width).unbind(2)
        inputs = {"residual": x, "branch": branch, "gate": gate, "scale": scale, "shift": shift}
        inputs |= {"index": draw.integers(rows, count, length)} if indexed else {}
        _assert_invariant(draw, adaln.gated_residual_modulate, inputs)
    else:
        banks = draw.randint(1, 5)
        tables = dict(zip(("scale", "shift"), draw.floats(dtype, 2, banks, width), strict=True))
        options = {"grad_order": draw.choice(("tiled", "sequential"))}
        batched = {"x": x, "index": draw.integers(banks, count, length)}
        _assert_invariant(draw, adaln.modulate, batched, tables | options)


def norm_trial(draw: Draw) -> None:
    compiles = draw.backend == "triton"
    width = draw.choice((128, 1100)) if compiles else draw.size(16384)
    dtype, weight_dtype = (torch.bfloat16 if compiles else draw.choice(FLOATS) for _ in range(2))
    x, other = draw.floats(dtype, 2, draw.size(24), draw.size(24), width, std=draw.choice((1, 30)))
    weight, bias = draw.floats(weight_dtype, 2, width)
    residual = other if compiles else draw.choice((other, other.float()))
    function, batched, shared = draw.choice(
        [
            (norm.rms_norm, {}, {"weight_offset": draw.choice((0.0, 1.0))}),
            (norm.layer_norm, {}, {"bias": bias}),
            (norm.add_rms_norm, {"residual": residual}, {}),
            (norm.gated_rms_norm, {"gate": other}, {}),
        ]
    )
    rounding = "eager" if compiles else draw.choice(("once", "eager"))
    options = {"weight": weight, "rounding": rounding}
    _assert_invariant(draw, cast(Any, function), {"x": x} | batched, shared | options)


def sigma_h3_trial(draw: Draw) -> None:
    build = partial(sigma_h3.sigma_schedule, 2 + draw.size(200), draw.uniform(1, 16))
    schedule = build(device=draw.device, backend=draw.backend)
    assert_same_bits(schedule[:2], build(device="cpu", backend="reference")[:2], label="schedule")
    count = draw.randint(1, 5)
    x, velocity, noise = draw.floats(draw.choice(FLOATS), 3, count, draw.size(40), draw.size(500))
    batched = {"sample": x, "velocity": velocity}
    kind, toward = draw.choice(("flow_grpo", "dance_grpo", "cps")), draw.choice(("data", "noise"))
    last_has_no_noise = kind == "cps"
    batched["index"] = draw.integers(schedule.num_model_evals - last_has_no_noise, count)
    if draw.random() < 0.5:
        _assert_invariant(draw, partial(sigma_h3.step, schedule, velocity_toward=toward), batched)
        return
    options: Inputs = {"kind": kind, "noise_level": draw.uniform(0.1, 1), "velocity_toward": toward}
    sde_step = partial(sigma_h3.sde_step, schedule, **options)
    rollout = sde_step(**batched, noise=noise, backend=draw.backend)
    replay = _assert_invariant(draw, sde_step, batched | {"next_sample": rollout.next_sample})
    assert_same_bits(replay["output 1"], rollout.logprob, label="replay")


def linattn_trial(draw: Draw) -> None:
    rule, count, length = draw.choice(list(samples.FUNCTIONS)), draw.randint(1, 3), draw.size(400)
    dims, dtype = (128, 128), torch.bfloat16
    if draw.backend == "cuda":
        dims, dtype = draw.choice(((64, 64), dims)), draw.choice(HALVES)
    heads = draw.choice(((1, 1), (1, 2), (2, 2)))
    options = {"heads": heads, "dims": dims, "dtype": dtype, "seed": draw.randrange(2**20)}
    inputs = samples.sample(rule, (count, length), **options)  # type: ignore[arg-type]
    inputs = {name: x.to(draw.device) for name, x in inputs.items()}
    function = samples.FUNCTIONS[rule]
    trained = _assert_invariant(draw, function, inputs, portable=False)["output 0"]

    cache: linattn.StateCache = samples.cache_for(rule, count, inputs, backend=draw.backend)
    plans = [draw.cuts(length) for _ in range(count)]
    for step in range(max(map(len, plans))):
        slots = [slot for slot in draw.sample(range(count), count) if step < len(plans[slot])]
        spans = [(slot, slice(*plans[slot][step])) for slot in slots]
        packed = {name: torch.cat([x[span] for span in spans]) for name, x in inputs.items()}
        offsets = [0, *accumulate(span.stop - span.start for _, span in spans)]
        packed["cu_seqlens"] = torch.tensor(offsets, device=draw.device)
        served = function(**packed, cache=cache, slots=slots).output
        assert_same_bits(served, torch.cat([trained[span] for span in spans]), label="cache")


def attention_trial(draw: Draw) -> None:
    count, length, kv_heads = draw.randint(1, 3), draw.size(2500), draw.randint(1, 3)
    size, dtype, heads = 128, torch.bfloat16, kv_heads * draw.choice((1, 4))
    options: Inputs = draw.choice(({}, {"window": draw.size(1000)}))
    if draw.backend == "cuda":
        size, dtype = draw.choice((64, 128, 256)), draw.choice(HALVES)
        heads = kv_heads * draw.size(12)
        options = draw.choice((options, options, {"causal": False}))
        options |= draw.choice(({}, {"softcap": 5.0}, {"sinks": draw.floats(dtype, heads)}))
    q = draw.floats(dtype, count, length, heads, size)
    k, v = draw.floats(dtype, 2, count, length, kv_heads, size)
    spans = [sorted(draw.sample(range(length + 1), 2)) for _ in range(count)]
    ranges = torch.tensor(spans, dtype=torch.int32, device=draw.device)
    batched = {"q": q, "k": k, "v": v, "key_range": ranges, "query_range": ranges}
    padded = _assert_invariant(draw, attention.attention, batched, options, portable=False)

    def real(x: Tensor) -> list[Tensor]:
        return [row[start:end] for row, (start, end) in zip(x, spans, strict=True)]

    inputs = {name: torch.cat(real(batched[name])) for name in "qkv"}
    inputs["cu_seqlens"] = paging.offsets([end - start for start, end in spans]).to(draw.device)
    packed = _with_gradients(attention.attention, inputs | options, draw.backend)
    for name in ("output 0", *"qkv"):
        assert_same_bits(packed[name], torch.cat(real(padded[name])), label=f"packed {name}")

    # Each sequence brings a chunk or a decode step from somewhere, if that can't see what follows.
    ends = [draw.randint(1, len(x)) if options.get("causal", True) else len(x) for x in real(q)]
    chunks = [slice(end - draw.choice((1, min(draw.size(end), end))), end) for end in ends]
    keys, values = ([x[:end] for x, end in zip(real(y), ends, strict=True)] for y in (k, v))
    step: Inputs = paging.in_pages(
        keys, values, 16 * draw.choice((1, 1, 3, 16)), seed=draw.randrange(99)
    )
    step["cu_seqlens"] = paging.offsets([x.stop - x.start for x in chunks]).to(draw.device)
    step["q"], trained = (
        torch.cat([x[chunk] for x, chunk in zip(real(y), chunks, strict=True)])
        for y in (q, padded["output 0"])
    )
    served = attention.paged_attention(**step, **options, backend=draw.backend)
    assert_same_bits(served, trained, label="paged")


def rope_trial(draw: Draw) -> None:
    count, length, heads = draw.randint(1, 3), draw.size(300), draw.size(40)
    size, pairs, dtype, table_dtype = 128, 32, torch.bfloat16, torch.float32
    if draw.backend == "cuda":
        size, dtype, table_dtype = 2 * draw.size(150), draw.choice(FLOATS), draw.choice(FLOATS)
        pairs = min(draw.size(size), size // 2)
    x, v = draw.floats(dtype, 2, count, length, heads, size)
    cos, sin = map(draw.view, draw.floats(table_dtype, 2, length, pairs))
    turn = partial(attention.rope, cos=cos, sin=sin, interleaved=draw.random() < 0.5)
    k = _assert_invariant(draw, turn, {"x": x})["output 0"]

    pages = count * length // 16 + 2
    pools = draw.floats(dtype, 2, pages, 16, heads, size)
    slots = draw.floats(torch.float32, 16 * pages).argsort()[: count * length].view(count, -1) - 1
    written = [draw.view(pool.clone()) for pool in pools]
    attention.write_kv(
        draw.view(k), draw.view(v), written[0], written[1], slots, backend=draw.backend
    )
    pools.flatten(1, 2)[:, slots[slots >= 0]] = torch.stack([k, v])[:, slots >= 0]
    assert_same_bits(written, list(pools), label="write_kv")


def causal_conv1d_trial(draw: Draw) -> None:
    dtype = torch.bfloat16 if draw.backend == "triton" else draw.choice(FLOATS)
    count, length, channels = draw.randint(1, 4), draw.size(700), draw.size(3000)
    x, width = draw.floats(dtype, count, length, channels), draw.randint(2, 4)
    shared: Inputs = {"weight": draw.floats(dtype, channels, width)}
    shared["bias"] = draw.floats(dtype, channels)
    function = partial(linattn.causal_conv1d, activation=draw.choice(("silu", None)))
    trained = _assert_invariant(draw, function, {"x": x}, shared)["output 0"]

    state = draw.view(draw.floats(dtype, count, width - draw.randint(0, 1), channels)).mT
    plans, on_device = [draw.cuts(length) for _ in x], partial(torch.tensor, device=draw.device)
    for step in range(max(map(len, plans))):
        slots = [slot for slot in draw.sample(range(count), count) if step < len(plans[slot])]
        spans = [(slot, slice(*plans[slot][step])) for slot in slots]
        served = function(
            torch.cat([x[span] for span in spans]),
            **shared,
            cu_seqlens=on_device([0, *accumulate(span.stop - span.start for _, span in spans)]),
            state=state,
            slots=on_device(slots),
            has_initial_state=on_device([step > 0] * len(slots)),
            backend=draw.backend,
        )
        assert_same_bits(served, torch.cat([trained[span] for span in spans]), label="state")


def moe_trial(draw: Draw) -> None:
    dtype = torch.bfloat16 if draw.backend == "triton" else draw.choice(FLOATS)
    tokens, groups = draw.size(1500), draw.choice((1, 1, 3, 8))
    size = max(2, draw.size(128 // groups if draw.backend == "triton" else 1024 // groups) // 2)
    count, top_groups = groups * size, draw.randint(1, groups)
    options: Inputs = {"k": min(draw.size(16), top_groups * size), "scale": draw.uniform(1, 3)}
    options |= {"scoring": draw.choice(("softmax", "sigmoid")), "normalize": draw.random() < 0.5}
    options |= {"groups": groups, "top_groups": top_groups}
    if draw.random() < 0.5:
        options["bias"] = draw.floats(torch.float32, count, std=0.1)
    logits = draw.floats(dtype, tokens, count, std=draw.choice((0.01, 1, 50)))
    weights, experts, *_ = _assert_invariant(draw, moe.route, {"logits": logits}, options).values()
    replayed = moe.route(logits, **options, experts=experts, backend=draw.backend)
    assert_same_bits(replayed.weights, weights, label="replay")

    local = draw.randint(1, count)  # the others are another rank's

    def there_and_back(x: Tensor, experts: Tensor, weights: Tensor, backend: str) -> Tensor:
        dispatched = moe.dispatch(x, experts, local, backend=backend)
        expected = moe.dispatch(x.detach(), experts, local, backend="reference")
        assert_same_bits(dispatched, expected, label="dispatch")
        return moe.combine(dispatched.rows, weights, dispatched.order, backend=backend)

    x = draw.floats(dtype, tokens, draw.size(3000))
    _assert_invariant(draw, there_and_back, {"x": x, "experts": experts, "weights": weights})


TRIALS = {
    "adaln": adaln_trial,
    "attention": attention_trial,
    "causal-conv1d": causal_conv1d_trial,
    "linattn": linattn_trial,
    "linear-logprob": linear_logprob_trial,
    "logprob": logprob_trial,
    "matmul": matmul_trial,
    "moe": moe_trial,
    "norm": norm_trial,
    "rope": rope_trial,
    "sample": sample_trial,
    "sigma-h3": sigma_h3_trial,
    "swiglu": swiglu_trial,
}
