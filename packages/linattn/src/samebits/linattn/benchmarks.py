"""What `samebits bench` times, and how it calls the peers."""

import importlib
import os
import weakref
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from samebits.core.suite import Benchmark, Inputs, Peer, Traffic
from samebits.linattn import StateCache, oracle
from samebits.linattn.contract import CHUNK
from samebits.linattn.samples import FUNCTIONS, cache_for

RAGGED = [5000, 17, 3100, 900, 64, 4303, 1, 2999]
_FLA_NAMES = {"gdn": "gated_delta_rule", "kda": "kda", "gdn2": "gdn2"}
_CUDNN_NAMES = {"gdn": "gated_delta_net", "kda": "kimi_delta_attention"}  # those for Hopper


def _inputs(
    rule: str,
    lengths: tuple[int, int] | list[int],
    heads: tuple[int, int],
    width: int,
    fused: bool,
    device: torch.device,
) -> Inputs:
    tokens = (1, sum(lengths)) if isinstance(lengths, list) else lengths
    q, k, v = (torch.randn(*tokens, heads[at], width, device=device) for at in (0, 0, 1))
    inputs = {"q": q if fused else normalize(q, dim=-1), "k": k if fused else normalize(k, dim=-1)}
    inputs["v"] = v
    if rule == "gdn2":
        inputs |= {"b": torch.rand_like(v), "w": torch.rand_like(v)}
    else:
        inputs["beta"] = torch.rand_like(v[..., 0])
    call: Inputs = {name: x.bfloat16() for name, x in inputs.items()}
    g = torch.rand_like(v[..., 0] if rule == "gdn" else v)
    call["g"] = g.bfloat16() if fused else g.mul_(-0.1)
    if fused:
        call["A_log"] = torch.rand(heads[1], device=device)
        call["dt_bias"] = torch.rand(g.shape[2:].numel(), device=device) - 4
        call |= {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}
    if isinstance(lengths, list):
        call["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], device=device)
    return call


def _ours(rule: str, **inputs: Any) -> Tensor:
    return FUNCTIONS[rule](**inputs).output


class _Decoder:
    """Appends the same token again and again, and so goes through a chunk's positions."""

    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.caches: dict[tuple[int, str], StateCache] = {}

    def __call__(self, backend: str, **inputs: Any) -> Tensor:
        q = inputs["q"]
        if (key := (id(q), backend)) not in self.caches:
            self.caches[key] = cache_for(self.rule, len(q), inputs, backend=backend)
            weakref.finalize(q, self.caches.pop, key)
        return FUNCTIONS[self.rule](**inputs, cache=self.caches[key]).output


def _eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **more: Any,
) -> Tensor:
    """The chunked algorithm in float32, since the recurrence would take minutes."""
    b, w = (more["b"], more["w"]) if beta is None else (beta[..., None],) * 2
    q, k, g = q.float(), k.float(), (g if g.ndim == 4 else g[..., None]).float()
    if "A_log" in more:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
        g = oracle.gate(g, more["A_log"], more["dt_bias"], None)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * q.shape[3] ** -0.5, k))
    offsets = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    spans = [
        (at, min(at + CHUNK, end)) for a, end in pairwise(offsets) for at in range(a, end, CHUNK)
    ]
    sizes = [stop - start for start, stop in spans]
    terms = [x.transpose(1, 2).split(sizes, 2) for x in (q, k, b * k, w * v.float(), g)]
    outputs = []
    for (start, _), *chunk in zip(spans, *terms, strict=True):
        if start in offsets:
            state = q.new_zeros(len(q), v.shape[2], k.shape[3], v.shape[3])
        output, state = checkpoint(_eager_chunk, state, *chunk, use_reentrant=False)
        outputs.append(output)
    return torch.cat(outputs, 2).transpose(1, 2).to(v.dtype)


def _eager_chunk(
    state: Tensor, q: Tensor, k: Tensor, eraser: Tensor, value: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    decay = g.cumsum(2).exp()  # dividing by it is safe for these inputs' mild gates
    q, eraser, k = q * decay, eraser * decay, k / decay
    update = torch.linalg.solve_triangular(
        (eraser @ k.mT).tril(-1), value - eraser @ state, upper=False, unitriangular=True
    )
    output = q @ state + (q @ k.mT).tril() @ update
    return output, (state + k.mT @ update) * decay[:, :, -1, :, None]


def _fla(rule: str, form: str) -> Any:
    for other in ("FLA_FLASH_QLA", "FLA_FLASH_KDA"):  # else it hands its calls to these libraries
        os.environ.setdefault(other, "0")
    name = _FLA_NAMES[rule]
    return getattr(importlib.import_module(f"fla.ops.{name}"), f"{form}_{name}")


def _fla_chunk(rule: str) -> Callable[..., Any]:
    function = _fla(rule, "chunk")
    return lambda **inputs: function(**inputs)[0]


def _fla_decode(rule: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    function, state = _fla(rule, "fused_recurrent"), torch.zeros(shape, device="cuda")
    return lambda **inputs: function(**inputs, initial_state=state, output_final_state=True)[0]


def _flash_qla() -> Callable[..., Any]:
    from flash_qla import chunk_gated_delta_rule

    # Its automatic split drops decayed history, and depends on the batch.
    return lambda **inputs: chunk_gated_delta_rule(**inputs, auto_cp=False)[0]


@cache
def _even_offsets(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length


def _cudnn(rule: str) -> Callable[..., Any]:
    """It takes packed tokens only, and on Hopper a float32 beta."""
    function = getattr(importlib.import_module("cudnn.linear_attention.ops"), _CUDNN_NAMES[rule])

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        offsets = _even_offsets(*q.shape[:2], q.device) if cu_seqlens is None else cu_seqlens
        packed = (x.flatten(0, 1) for x in (q, k, v, g, beta.float()))
        return function(*packed, offsets)[0].view_as(v)

    return run


def _flashinfer_prefill() -> Callable[..., Any]:
    """It takes packed tokens only. Converting the gates to its form isn't timed."""
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule

    @cache
    def gates(g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        return g.exp().flatten(0, 1), beta.float().flatten(0, 1)

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        offsets = _even_offsets(*q.shape[:2], q.device) if cu_seqlens is None else cu_seqlens
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return function(*packed, *gates(g, beta), cu_seqlens=offsets).view_as(v)

    return run


def _flashinfer_decode(shape: tuple[int, ...]) -> Callable[..., Any]:
    """It applies a softplus and a sigmoid to its gates, so it gets their inverses, untimed."""
    function = importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose
    state, zeros = torch.zeros(shape, device="cuda"), torch.zeros(shape[1], device="cuda")

    @cache
    def gates(g: Tensor, beta: Tensor) -> dict[str, Tensor]:
        a, b = (-g).expm1().clamp(min=1e-6).log(), beta.float().logit(1e-6)
        return {"A_log": zeros, "dt_bias": zeros, "a": a.to(beta.dtype), "b": b.to(beta.dtype)}

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return function(q, k, v, state, **gates(g, beta), use_qk_l2norm=False)[0]

    return run


def _training_peers(rule: str, fused: bool) -> dict[str, Peer]:
    peers = {"FLA": Peer(partial(_fla_chunk, rule))}
    if rule == "gdn" and not fused:
        peers["FlashQLA"] = Peer(_flash_qla)
        peers["FlashInfer"] = Peer(_flashinfer_prefill, has_backward=False)
    if rule in _CUDNN_NAMES and not fused:
        peers["cuDNN"] = Peer(partial(_cudnn, rule))
    return peers


def _training(
    rule: str,
    lengths: tuple[int, int] | list[int],
    heads: tuple[int, int] = (32, 32),
    width: int = 128,
    fused: bool = False,
    only_peers: tuple[str, ...] | None = None,
) -> Benchmark:
    peers = _training_peers(rule, fused)
    if only_peers is not None:
        peers = {name: peer for name, peer in peers.items() if name in only_peers}
    inputs = partial(_inputs, rule, lengths, heads, width, fused)
    tokens = sum(lengths) if isinstance(lengths, list) else lengths[0] * lengths[1]
    keys, output = (2 * tokens * count * width for count in heads)
    gates = (1 if fused else 2) * (output // width if rule == "gdn" else output)
    factors = 2 * output if rule == "gdn2" else output // width
    read = 2 * keys + output + gates + factors
    floats = ["q", "k", "v", "g", *(("b", "w") if rule == "gdn2" else ("beta",))]
    size = f"ragged {sum(lengths)}" if isinstance(lengths, list) else "{}x{}".format(*lengths)
    return Benchmark(
        f"{rule} {size}, {heads[0]}/{heads[1]} heads of {width}{', fused' if fused else ''}",
        partial(_ours, rule),
        inputs,
        _eager,
        Traffic(read, output),
        Traffic(read + output, read),
        differentiable=(*floats, *(("A_log", "dt_bias") if fused else ())),
        peers=peers,
        small=width < 128,
        times_eager=width < 128,  # its loop over the chunks only measures Python
        compiled=False,
    )


def _decode(rule: str, sequences: int) -> Benchmark:
    shape = (sequences, 32, 128, 128)
    peers = {"FLA": Peer(partial(_fla_decode, rule, shape))}
    if rule == "gdn":
        peers["FlashInfer"] = Peer(partial(_flashinfer_decode, shape))
    return Benchmark(
        f"{rule} decode {sequences}, 32/32 heads of 128",
        _Decoder(rule),
        partial(_inputs, rule, (sequences, 1), (32, 32), 128, False),
        _eager,
        Traffic(torch.Size(shape).numel() * 4, 0),
        peers=peers,
        compiled=False,
        times_eager=False,  # it starts from no state, so it does less
        period=CHUNK,
    )


BENCHMARKS = [
    *(_training(rule, (4, 4096)) for rule in FUNCTIONS),
    _training("gdn", (1, 16384)),
    _training("gdn", (4, 4096), heads=(16, 32), fused=True),  # Qwen3.5
    _training("gdn", RAGGED),
    # These show how time and memory grow. Other peers would tune themselves again for their heads.
    *(
        _training(rule, (1, length), heads=(8, 8), only_peers=("FlashInfer",))
        for rule in FUNCTIONS
        for length in (16_000, 160_000)
    ),
    _training("gdn", (1, 128), heads=(2, 2), width=32, only_peers=()),
    *(_decode(rule, 128) for rule in FUNCTIONS),
    _decode("gdn", 1),
]
