"""What a whole model's promise asks of a delta-rule layer, beyond linattn's own patch."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from samebits.core.patching import Site, modules_of
from samebits.linattn.integrations.samples import KEYWORD, MaskAndPacking, Packing
from samebits.linattn.integrations.transformers import is_patched_layer
from samebits.models.pointwise import PointwiseWrapper
from samebits.models.refusal import can_read


class _DeltaRuleWrapper(PointwiseWrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs, whole_model=True)


def delta_rule_sites(model: nn.Module) -> Iterator[Site]:
    for prefix, module in modules_of(model):
        if is_patched_layer(module):
            wrapper = _DeltaRuleWrapper(has_functions=False)
            yield Site(f"{prefix}forward", module, "forward", wrapper, {}, wraps=True)


def padding_arguments(real: Tensor) -> dict[str, Any]:
    """transformers hides the padding from these layers in some calls, such as one of a token."""
    if can_read(real) and real.all():
        return {}
    return {KEYWORD: MaskAndPacking(real, Packing(real.shape[1]))}
