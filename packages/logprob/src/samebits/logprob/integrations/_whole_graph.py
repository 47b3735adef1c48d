"""Lets verl's fused heads into a graph that mustn't break, where no frame tells whose they are."""

from typing import Any

import torch

from samebits.core.patching import PatchError, has_user_hooks
from samebits.logprob.integrations._model_head import UnfusableError, fused_head


def needs_no_model() -> bool:
    """Whether `fullgraph=True` is tracing a call whose arguments say all that its head does."""
    return torch.compiler.is_dynamo_compiling() and _traced_head_is_plain()


@torch.compiler.assume_constant_result
def _traced_head_is_plain() -> bool:
    """Runs while Dynamo traces, and reads Dynamo's frames. PyTorch has no public way to."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root = InstructionTranslator.current_tx()
    if not root.one_graph:  # after a break, the caller may be outside the graph
        return False
    frame: Any = root.output.current_tx
    while frame is not None and frame.f_globals.get("__name__", "").startswith("samebits."):
        frame = frame.parent
    module = "" if frame is None else frame.f_globals.get("__name__", "")
    if not module.startswith("verl.models.transformers."):
        return not module.startswith("verl.models.")
    traced = frame.symbolic_locals["self"].realize()
    # Another model of this class may have another config.
    install_guard(traced.source.make_guard(GuardBuilder.ID_MATCH))
    if not _is_plain(traced.value):
        raise PatchError(
            f"{type(traced.value).__name__}'s head is more than a product with its weight, which "
            "is all that verl's fused forward has in a whole graph: compile without fullgraph"
        )
    return True


def _is_plain(model: Any) -> bool:
    weight = model.lm_head.weight
    hidden = torch.zeros(1, 1, weight.shape[1], dtype=weight.dtype, device=weight.device)
    try:
        head = fused_head(model, hidden)
    except UnfusableError:
        return False
    return (
        head[1:] == (1.0, None)
        and head.hidden.is_set_to(hidden)
        and model.lm_head.bias is None
        and not has_user_hooks(model.lm_head)
    )
