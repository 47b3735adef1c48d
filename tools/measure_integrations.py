"""Times the one-operator patches on full-size layers with random weights, for the manual.

It needs a GPU, transformers, diffusers and fla-core. `--tiny` tries it on a CPU.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor, nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from samebits.adaln.integrations.diffusers import patch as patch_adaln
from samebits.core import trace
from samebits.core.bench.clock import Clock
from samebits.linattn.integrations.transformers import patch as patch_linattn
from samebits.swiglu.integrations.transformers import patch as patch_swiglu

Variant = Callable[[], AbstractContextManager[object]]
TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@contextmanager
def patched_qwen(model: nn.Module) -> Iterator[None]:
    with patch_linattn(model), patch_swiglu(model):
        yield


def without_fla() -> AbstractContextManager[object]:
    """What transformers runs where FLA isn't installed. It decides when a model is imported."""
    again = importlib.util.module_from_spec(qwen.__spec__)
    with mock.patch.dict(sys.modules, fla=None):
        qwen.__spec__.loader.exec_module(again)
    names = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    return mock.patch.multiple(qwen, **{name: getattr(again, name) for name in names})


def qwen_config(tiny: bool) -> Any:
    """Qwen3.5's default sizes, with one period of its layers and a smaller vocabulary."""
    sizes = TINY_CONFIG if tiny else {}
    return qwen.Qwen3_5TextConfig(num_hidden_layers=4, vocab_size=64 if tiny else 32768, **sizes)


def device(tiny: bool) -> torch.device:
    """Entered only to make tensors, since a default device slows every call."""
    return torch.device("cpu" if tiny else "cuda")


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


class ImageBlock:
    """A Qwen-Image block and its inputs. An edit has a second image, at timestep 0."""

    def __init__(self, tiny: bool, batch: int, tokens: int, edit: bool = False) -> None:
        heads, tokens, text = (1, 8, 4) if tiny else (24, tokens * (1 + edit), 256)
        width = heads * 128
        self.module = QwenImageTransformerBlock(width, heads, 128, zero_cond_t=edit).bfloat16()
        self.inputs = random(batch, tokens, width), random(batch, text, width)
        self.temb = random(batch * (1 + edit), width)
        self.rotary = [torch.polar(torch.ones(n, 64), torch.randn(n, 64)) for n in (tokens, text)]
        self.index = (torch.arange(tokens) * 2 // tokens).int()[None] if edit else None

    def __call__(self, samples: slice = slice(None)) -> tuple[Tensor, ...]:
        image, text = (x[samples] for x in self.inputs)
        return self.module(image, text, None, self.temb[samples], self.rotary, None, self.index)


def report_speed(
    title: str, run: Callable[[], tuple[Tensor, ...]], leaves: list[Tensor], **variants: Variant
) -> None:
    clock = Clock(leaves[0].device)

    def both() -> None:
        outputs = run()
        torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs], allow_unused=True)

    print(title)
    for name, variant in variants.items():
        for passes, call in (("forward", run), ("forward + backward", both)):
            if name == "with_fla" and call is both:  # which FLA refuses on Hopper with Triton 3.6
                continue
            with variant():
                with trace() as records:
                    call()
                time = statistics.median(clock.wall_time(call, 2) for _ in range(3))
                peak = clock.peak_bytes(call) if clock.on_gpu else 0
            backends = ", ".join(sorted({f"{x.operator} on {x.backend}" for x in records}))
            print(f"  {name:<12}{passes:<20}{time / 1e3:8.2f} ms {peak >> 20:7} MiB  {backends}")


def speed(tiny: bool, with_fla: bool) -> None:
    for title, edit in (("Qwen-Image block", False), ("Qwen-Image block, zero_cond_t", True)):
        with device(tiny):
            block = ImageBlock(tiny, 1, 4096 if edit else 6889, edit)
        report_speed(
            f"{title}, {block.inputs[0].shape[1]} + {block.inputs[1].shape[1]} tokens",
            block,
            [*block.inputs, block.temb, *block.module.parameters()],
            unpatched=nullcontext,
            patched=partial(patch_adaln, block.module),
        )
    config = qwen_config(tiny)
    with device(tiny):
        layer = qwen.Qwen3_5DecoderLayer(config, 0).bfloat16()
        x = random(2, 8 if tiny else 4096, config.hidden_size)
    report_speed(
        f"Qwen3.5 linear-attention layer with its MLP, {x.shape[0]} x {x.shape[1]} tokens",
        lambda: (layer(x, None),),
        [x, *layer.parameters()],
        unpatched=without_fla,
        patched=partial(patched_qwen, layer),
        **({"with_fla": nullcontext} if with_fla else {}),
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="small layers, on the CPU")
    parser.add_argument(
        "--fla", action="store_true", help="also time FLA, which first tunes itself"
    )
    options = parser.parse_args(arguments)
    if not options.tiny:
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU; pass --tiny to try this on the CPU")
        print(torch.cuda.get_device_name())
    torch.manual_seed(0)
    speed(options.tiny, options.fla)


if __name__ == "__main__":
    main()
