"""Times one block of each diffusers transformer on a GPU, unpatched and patched.

Each has a real model's widths and random bfloat16 weights. `--tiny` tries it on a CPU.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from tables import Row, Table, add_output_option
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits.core import trace
from samebits.core.bench.clock import Clock
from samebits.models import patch
from samebits.models.diffusers.families import is_kept_in_float32

SAMPLES, SAMPLE_MICROSECONDS = 5, 100_000


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def qwen_image(model: Any, tokens: int, text: int) -> Callable[[], Any]:
    width = model.inner_dim
    tables = [torch.polar(torch.ones(n, 64), torch.randn(n, 64)) for n in (tokens, text)]
    streams = random(1, tokens, width), random(1, text, width)
    return partial(model.transformer_blocks[0], *streams, None, random(1, width), tables)


def flux(model: Any, tokens: int, text: int, *, single: bool = False) -> Callable[[], Any]:
    block = (model.single_transformer_blocks if single else model.transformer_blocks)[0]
    width, tables = model.inner_dim, model.pos_embed(torch.rand(text + tokens, 3) * 64)
    streams = random(1, tokens, width), random(1, text, width)
    return partial(block, *streams, random(1, width), tables)


def wan(model: Any, tokens: int, text: int) -> Callable[[], Any]:
    width, angles = model.proj_out.in_features, torch.randn(1, tokens, 1, 64)
    tables = [x.repeat_interleave(2, -1) for x in (angles.cos(), angles.sin())]
    streams = random(1, tokens, width), random(1, text, width)
    return partial(model.blocks[0], *streams, random(1, 6, width), tables)


def minimax_h3(model: Any, tokens: int, text: int) -> Callable[[], Any]:
    config, rows = model.config, (torch.arange(text + tokens) < text).long()
    x, times = random(1, text + tokens, config.hidden_size), random(1, config.time_embed_dim)
    tables = model.rope(torch.rand(text + tokens, 3) * 64)
    return partial(model.transformer_blocks[0], x, times, rows, tables)


class Block(NamedTuple):
    model: str  # its class, whose default config is a published model's
    sizes: dict[str, int]
    bind: Callable[[Any, int, int], Callable[[], Any]]  # gives a call of the block
    tokens: int
    text: int


BLOCKS = {
    "Qwen-Image": Block("QwenImageTransformer2DModel", {}, qwen_image, 6889, 256),
    "Flux": Block("FluxTransformer2DModel", {"num_single_layers": 0}, flux, 4096, 512),
    "Flux-single": Block(
        "FluxTransformer2DModel", {"num_single_layers": 1}, partial(flux, single=True), 4096, 512
    ),
    "Wan": Block("WanTransformer3DModel", {}, wan, 32760, 512),
    "MiniMax-H3": Block(
        "MiniMaxH3Transformer3DModel", {"num_refiner_layers": 0}, minimax_h3, 16128, 256
    ),
}
TINY = {
    "Wan": {"ffn_dim": 64},
    "MiniMax-H3": {"ffn_dim": 64, "hidden_size": 64, "time_embed_hidden_dim": 64},
}


def build(block: Block, sizes: dict[str, int]) -> Any:
    """In the dtypes that `from_pretrained` gives."""
    model = getattr(diffusers, block.model)(num_layers=1, **block.sizes | sizes)
    for name, parameter in model.named_parameters():
        if not is_kept_in_float32(model, name):
            parameter.data = parameter.data.bfloat16()
    return model


def measure(run: Any, clock: Clock) -> Row:
    """Memory is the peak of forward with backward, beyond weights and inputs."""
    inputs = [x for x in tree_leaves(run.args) if isinstance(x, Tensor) and x.requires_grad]
    leaves = [*inputs, *run.func.parameters()]

    def both() -> None:
        outputs = tree_leaves(run())
        torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])

    row: Row = {}
    rollout = torch.no_grad()(lambda: run())
    calls = {"Rollout, ms": rollout, "Training's forward, ms": run, "With backward, ms": both}
    for column, call in calls.items():
        call()  # compiles and plans
        microseconds = clock.wall_time(call, 1)
        if clock.on_gpu:
            repeats = math.ceil(SAMPLE_MICROSECONDS / microseconds)
            microseconds = statistics.median(clock.wall_time(call, repeats) for _ in range(SAMPLES))
        row[column] = microseconds / 1e3
    row["MiB"] = round(clock.peak_bytes(both) / 2**20) if clock.on_gpu else ""
    with trace() as records:
        both()
    return row | {"Backends": ", ".join(sorted({x.backend for x in records}))}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("blocks", nargs="*", metavar="block", help=f"default: {', '.join(BLOCKS)}")
    parser.add_argument("--tiny", action="store_true", help="small blocks, on the CPU")
    add_output_option(parser)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.blocks if name not in BLOCKS]:
        parser.error(f"unknown block {unknown[0]}; there are {', '.join(BLOCKS)}")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --tiny to try this on the CPU")
    device = torch.device("cpu" if options.tiny else "cuda")
    clock, table = Clock(device), Table("diffusion", options.output, device)
    for name in options.blocks or BLOCKS:
        block = BLOCKS[name]._replace(tokens=8, text=4) if options.tiny else BLOCKS[name]
        sizes = {"num_attention_heads": 1} | TINY.get(name, {}) if options.tiny else {}
        with device:  # only to make tensors, since a default device slows every call
            model = build(block, sizes)
            run = block.bind(model, block.tokens, block.text)
        names = {"Model": name, "Tokens": f"{block.tokens} + {block.text}"}
        table.add(names | {"Run": "unpatched"} | measure(run, clock))
        # A patched model's forward runs its blocks under autocast.
        with patch(model, on_uncovered="raise"), torch.autocast(device.type, torch.bfloat16):
            table.add(names | {"Run": "samebits"} | measure(run, clock))


if __name__ == "__main__":
    main()
