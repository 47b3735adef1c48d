"""Log-probs and entropies for TRL's trainers."""

from typing import Any

import torch
from torch import Tensor

from samebits.core.patching import Patch, PatchError, Site, function_site, install, own_forward
from samebits.logprob import (
    linear_logprob,
    linear_token_stats,
    logprob_and_entropy,
    project,
    selected_logprob,
)
from samebits.logprob.integrations._model_head import Head, UnfusableError, fused_head
from samebits.logprob.integrations._shared import (
    caller_variables,
    chosen_dtype,
    in_compute_dtype,
    model_of,
    row_stats,
)

__all__ = ["patch"]

_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PADDING = -1  # of TRL's lists of ids
_METRIC_ROWS = 1024  # whose whole logits are held at a time


def patch() -> Patch:
    """Makes every TRL trainer in this process compute log-probs and entropies with samebits.

    It replaces TRL's fused LM head, `selective_log_softmax`, `entropy_from_logits` and
    `selective_log_softmax_and_entropy`. Their results are then float32, and don't depend on the
    batch. Call it before or after a trainer is made. `samebits.models.patch` calls it for you.

    Returns:
        A handle, whose `undo()` brings TRL's functions back.

    Raises:
        PatchError: if this version of TRL lacks those functions, or gives them other parameters.
    """
    head, utils = "_ChunkedLogProbFunction", "trl.trainer.utils"
    sites = [
        function_site(utils, f"{head}.apply", _head, declared_by=f"{head}.forward"),
        function_site(utils, "selective_log_softmax", _logprob),
        function_site(utils, "entropy_from_logits", _entropy),
        function_site(utils, "selective_log_softmax_and_entropy", _logprob_and_entropy),
    ]
    # torch.compile traces an autograd function's `forward`, and would never see our `apply`. It
    # can't trace one that a patch holds, so it breaks the graph there and calls `apply`.
    sites.append(Site(f"{utils}.{head}.forward", sites[0].owner, "forward", own_forward, {}))
    return install(sites, wanted=f"log-prob function in {utils}")


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The targets' log-probs, each of `_OUTPUTS` that is asked for, and those of `score_ids`."""
    dtype = None
    if (caller := caller_variables("trl.trainer.utils")) is not None:
        model = model_of(caller)
        head = _models_head(model, hidden, logit_scale, final_logit_softcapping)
        hidden, logit_scale, final_logit_softcapping = head
        dtype = chosen_dtype(model.get_output_embeddings())
    hidden, weight = in_compute_dtype(hidden, weight, dtype)
    bias = None if bias is None else bias.clone()  # as for the weight under ZeRO-3
    options: dict[str, Any] = {
        "bias": bias,
        "logit_scale": logit_scale,
        "temperature": temperature,
        "softcap": final_logit_softcapping,
    }
    ids = targets[:, None] if score_ids is None else torch.cat([targets[:, None], score_ids], 1)
    found, logprobs = {}, None
    if "entropy" in outputs or "log_sum_sq_probs" in outputs:
        stats = linear_token_stats(hidden, weight, ids, ignore_index=_PADDING, **options)
        found = {"entropy": stats.entropy, "log_sum_sq_probs": stats.sum_p_squared.detach().log()}
        logprobs = stats.logprob
    if logprobs is None or support_ids is not None:
        # TRL counts the target in its support, and leaves the statistics to the whole vocabulary.
        allowed = None if support_ids is None else torch.cat([ids[:, :1], support_ids], 1)
        logprobs = linear_logprob(
            hidden, weight, ids, allowed=allowed, ignore_index=_PADDING, **options
        )
    if "mean_logits" in outputs or "is_top1" in outputs:
        found |= _metrics(hidden, weight, targets, **options)
    asked = (found[name] if name in outputs else None for name in _OUTPUTS)
    return logprobs[:, 0], *asked, None if score_ids is None else logprobs[:, 1:]


def _models_head(model: Any, hidden: Tensor, logit_scale: float, softcap: float | None) -> Head:
    """TRL takes the scale and the cap from the config keys of the families that it knows.

    Those stand where the model's forward does nothing of the kind.
    """
    try:
        head = fused_head(model, hidden[None])
    except UnfusableError as error:
        raise PatchError(f"TRL's fused head can't score {type(model).__name__}: {error}") from error
    if head[1:] == (1.0, None) and head.hidden[0].is_set_to(hidden):
        return Head(hidden, logit_scale, softcap)
    return head._replace(hidden=head.hidden[0])


@torch.no_grad()
def _metrics(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None,
    logit_scale: float,
    temperature: float,
    softcap: float | None,
) -> dict[str, Tensor]:
    """What SFT and DPO log about the logits themselves."""
    means, likeliest = [], []
    for rows in hidden.split(_METRIC_ROWS):
        logits = project(rows, weight, bias, logit_scale=logit_scale)
        if softcap is not None:
            logits.div_(softcap).tanh_().mul_(softcap)
        means.append(logits.mean(1) / temperature)
        likeliest.append(logits.argmax(1))
    return {"mean_logits": torch.cat(means), "is_top1": torch.cat(likeliest) == targets}


def _logprob(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    if row_mask is None or index.ndim < logits.ndim:
        mask = None if row_mask is None else row_mask != 0
        return selected_logprob(logits, index, temperature=temperature, mask=mask)
    index = index.masked_fill(row_mask == 0, _PADDING)  # this mask has an entry for each id
    return selected_logprob(logits, index, temperature=temperature, ignore_index=_PADDING)


def _entropy(logits: Tensor, chunk_size: int = 128) -> Tensor:
    return row_stats(logits).entropy


def _logprob_and_entropy(
    logits: Tensor,
    index: Tensor,
    entropy_requires_grad: bool = True,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    mask = None if row_mask is None else row_mask != 0
    logprob, entropy = logprob_and_entropy(logits, index, temperature=temperature, mask=mask)
    return logprob, entropy if entropy_requires_grad else entropy.detach()
