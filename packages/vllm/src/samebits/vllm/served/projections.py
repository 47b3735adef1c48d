"""Linear layers: joined where they read one input, and split by their output columns.

Neither changes a bit, since each column is a sum of its own.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from samebits.core.patching import patched_methods
from samebits.vllm.served.ranks import Ranks
from samebits.vllm.served.shards import Shards, length
from samebits.vllm.served.survey import AttentionShape, Survey


class Product:
    """Takes over the forward of linear layers, whose weights lie in `weight` one after another.

    Args:
        gathers: whether a layer returns all its columns, or only this rank's.
    """

    def __init__(
        self,
        layers: list[nn.Linear],
        weight: Tensor,
        bias: Tensor | None,
        ranks: Ranks,
        gathers: bool,
    ) -> None:
        self.weight, self.bias, self.ranks = weight, bias, ranks
        self.gathers = gathers and ranks.size > 1
        patched = patched_methods(layers[0])["forward"]
        self._multiply = partial(patched.function, self, **patched.options)
        self._input: Tensor | None = None
        starts = accumulate((len(x.weight) for x in layers), initial=0)
        for layer, start in zip(layers, starts, strict=False):
            columns = slice(start, start + len(layer.weight))
            vars(layer)["forward"] = partial(self._forward, columns, layer is layers[-1])

    def _forward(self, columns: slice, is_last: bool, x: Tensor) -> Tensor:
        if x is not self._input:
            self._input, self._output = x, self._multiply(x)
            if self.gathers:
                self._output = self.ranks.gather(self._output).unflatten(-1, (self.ranks.size, -1))
        result = self._output[..., columns]
        if is_last:
            self._input = None
            del self._output
        return result.flatten(-2) if self.gathers else result


def split_projections(
    backbone: nn.Module, survey: Survey, ranks: Ranks, shards: Shards
) -> set[nn.Module]:
    """Returns the attention modules that now compute only this rank's heads."""
    local_rows: dict[nn.Module, slice] = {}
    local_blocks: dict[nn.Module, nn.Module] = {}
    for block in backbone.modules():
        if found := _local_block(block, survey.attentions.get(block), ranks):
            rows, local_blocks[block] = found
            local_rows |= rows

    for layers in _joinable(survey, ranks, local_rows):
        rows_of = {x: local_rows.get(x) or ranks.share(x.out_features) for x in layers}
        weight, bias = (_join(rows_of, name, shards) for name in ("weight", "bias"))
        assert weight is not None
        Product(layers, weight, bias, ranks, gathers=layers[0] not in local_rows)
    for last in local_blocks.values() if ranks.size > 1 else ():
        vars(last)["forward"] = partial(_on_gathered_input, last.forward, ranks)
    return local_blocks.keys() & survey.attentions.keys()


def _local_block(
    block: Any, shape: AttentionShape | None, ranks: Ranks
) -> tuple[dict[nn.Module, slice], nn.Module] | None:
    """Where nothing mixes heads or columns before a block's last layer, only that one gathers.

    Returns the rows of the first layers that this rank needs, and the last layer.
    """
    layers = {name for name, x in block.named_children() if isinstance(x, nn.Linear)}
    if layers == {"gate_proj", "up_proj", "down_proj"}:
        rows = ranks.share(width := block.up_proj.out_features)
        firsts = dict.fromkeys([block.gate_proj, block.up_proj], rows)
        return (firsts, block.down_proj) if ranks.can_split(width) else None
    if shape is None or layers != {"q_proj", "k_proj", "v_proj", "o_proj"}:
        return None
    norms = [x for x in block.children() if not isinstance(x, nn.Linear)]
    if any(len(weight) != shape.head_size for x in norms for weight in x.parameters()):
        return None  # OLMo 2 normalises all the heads as one row
    heads = {
        block.q_proj: shape.heads,
        block.k_proj: shape.key_heads,
        block.v_proj: shape.key_heads,
    }
    return {x: ranks.share(n, x.out_features // n) for x, n in heads.items()}, block.o_proj


def _joinable(
    survey: Survey, ranks: Ranks, local_rows: dict[nn.Module, slice]
) -> Iterator[list[nn.Linear]]:
    """A layer whose columns don't split evenly is left out, and every rank computes all of it."""
    for siblings in survey.siblings:
        kinds: dict[tuple[bool, bool], list[nn.Linear]] = {}
        for x in siblings:
            if x in local_rows or ranks.can_split(x.out_features):
                kinds.setdefault((x in local_rows, x.bias is None), []).append(x)
        yield from kinds.values()


def _join(rows_of: dict[nn.Linear, slice], name: str, shards: Shards) -> Tensor | None:
    """The layers' parameters become views of the result, so an update leaves no stale copy."""
    like = getattr(next(iter(rows_of)), name)
    if like is None:
        return None
    counts = [length(rows) for rows in rows_of.values()]
    joined = like.new_zeros(sum(counts), *like.shape[1:], device=shards.device)
    for (layer, rows), part in zip(rows_of.items(), joined.split(counts), strict=True):
        shards.assign(layer, name, part, 0, rows)
    return joined


def _on_gathered_input(forward: Any, ranks: Ranks, x: Tensor) -> Tensor:
    return forward(ranks.gather(x))


def split_head(head: nn.Linear, embedding: nn.Module | None, ranks: Ranks, shards: Shards) -> None:
    """A head that is tied to the `embedding` reads its rows of that one's weight."""
    if not ranks.can_split(head.out_features):
        ranks = Ranks()
    rows = ranks.share(head.out_features)
    if embedding is None:
        shards.allocate(head, "weight", 0, rows)
    else:
        shards[head, "weight"] = whole = shards[embedding, "weight"]
        head.weight = nn.Parameter(whole.tensor[rows], requires_grad=False)
    Product([head], head.weight, _join({head: rows}, "bias", shards), ranks, gathers=True)
