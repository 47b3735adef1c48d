"""The public functions."""

from typing import TYPE_CHECKING

from torch import Tensor

from samebits.core.arguments import (
    refuse_dtensor,
)
from samebits.core.fast_path import fast_path
from samebits.core.op import Given, Op
from samebits.logprob import inplace, steps
from samebits.logprob.calls import Score, Scores
from samebits.logprob.checks import (
    WHOLE_ROWS,
    check_logits,
    checked_call,
    checked_out,
    checked_out_pair,
    checked_targets,
)
from samebits.logprob.stats import TokenStats, stats_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@fast_path
def selected_logprob(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 log-probabilities of `targets` under `softmax(logits / temperature)`.

    Args:
        logits: `[..., V]` in float32, bfloat16 or float16.
        targets: integers, `[...]` or `[..., K]` for K tokens in a row. The result has this shape.
        temperature: a number, or a tensor with one value for each row.
        ignore_index: a target that gives 0 and no gradient.
        softcap: replaces each logit x by `softcap * tanh(x / softcap)` before the temperature.
        mask: a bool or an integer for each row. Rows where it is 0 give 0 and no gradient.
        vocab_size: the columns that count; the rest are padding.
        group: the ranks that each hold a slice of the vocabulary, in rank order. `targets` and
            `vocab_size` stay global. A DTensor needs no group.
        vocab_offset: this rank's first id. Passed on every rank, it saves an exchange of widths.
        validate: on a GPU, wait and raise for a bad target or temperature; else its row is NaN.
        inplace_backward: let backward write the gradient over `logits`.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result. Such a call has no gradient.
    """
    check_logits(logits, group is not None)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        sharded=group is not None,
        vocab_offset=vocab_offset,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
    )
    return _run(steps.selected_logprob, call, group, backend, checked_out(out, call)).logprob


@fast_path
def token_stats(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    group: "ProcessGroup | None" = None,
    vocab_offset: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
    out: TokenStats | None = None,
) -> TokenStats:
    """The targets' log-probs, and each row's entropy and other statistics, from one pass.

    The arguments are those of `selected_logprob`, but `out` is a `TokenStats`. A row that is
    masked, or whose targets are all ignored, gives 0 for each result.
    """
    check_logits(logits, group is not None)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        sharded=group is not None,
        vocab_offset=vocab_offset,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
        with_stats=True,
    )
    return stats_of(_run(steps.token_stats, call, group, backend, checked_out(out, call)))


@fast_path
def logprob_and_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and each row's entropy, from one pass.

    They have the bits of `token_stats`' first two results, and on CUDA take less time. The
    arguments are those of `selected_logprob`, but `out` is a pair.

    Returns:
        `(logprob, entropy)` in float32: in the targets' shape, and with one value for each row.
    """
    check_logits(logits)
    call = checked_call(
        logits,
        checked_targets(targets, logits),
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
        with_stats=True,
    )
    scores = _run(steps.logprob_and_entropy, call, None, backend, checked_out_pair(out, call))
    assert scores.entropy is not None
    return scores.logprob, scores.entropy


@fast_path
def log_softmax(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    inplace_backward: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 log-probabilities of every token, `[..., V]`, with `selected_logprob`'s bits.

    The arguments are those of `selected_logprob`. Columns from `vocab_size` on are `-inf`.
    """
    check_logits(logits)
    refuse_dtensor("logits", logits, WHOLE_ROWS)
    call = checked_call(
        logits,
        None,
        temperature=temperature,
        softcap=softcap,
        mask=mask,
        vocab_size=vocab_size,
        validate=validate,
        inplace_backward=inplace_backward,
    )
    return _run(steps.log_softmax, call, None, backend, checked_out(out, call)).logprob


def _run(
    op: Op[Score, Scores],
    call: Score,
    group: "ProcessGroup | None",
    backend: str | None,
    given: Given,
) -> Scores:
    inplace.accept_as_they_are(call.logits)
    # Imported late, since DTensor takes long and some builds of torch lack torch.distributed.
    if hasattr(call.logits, "device_mesh"):
        from samebits.logprob.shards.dtensor import score_dtensor

        if given:
            raise TypeError(
                "out can't be given with DTensor logits: pass their to_local() and group="
            )
        return score_dtensor(op, call, group, backend)
    if group is not None:
        from samebits.logprob.shards.group import score_in_group

        scores = score_in_group(call, group, backend, given)
    else:
        scores = op(call, backend, given)
    if call.inplace_backward:
        inplace.run_last(scores.logprob, call.logits)
    return scores
