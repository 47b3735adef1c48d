"""The public function."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from samebits.core.arguments import (
    check_flag,
    refuse_dtensor,
)
from samebits.core.fast_path import fast_path
from samebits.core.op import Op, Step
from samebits.core.several_outputs import checked_out_fields
from samebits.logprob.checks import WHOLE_ROWS, check_logits
from samebits.logprob.contract import MAX_SCALE
from samebits.logprob.sampling.calls import RESULT_DTYPES, Draw, allocate_drawn
from samebits.logprob.sampling.checks import (
    check_values,
    float_option,
    integer_option,
    integer_rows,
)
from samebits.logprob.sampling.contract import SAMPLE

_SAMPLE = Op(SAMPLE, "sample", Step("draw", allocate_drawn, check_values))


@dataclass(frozen=True)
class Sample:
    """The tokens that `sample` drew, and their log-probs.

    Each tensor has one value for each row, and no gradient. All but `tokens` are float32.

    Attributes:
        tokens: the ids, in int64.
        logprob: at the temperature, before any filter.
        filtered_logprob: under the filtered distribution that the token was drawn from.
        cutoff: the filters removed exactly the logits below this.
    """

    tokens: Tensor
    logprob: Tensor
    filtered_logprob: Tensor
    cutoff: Tensor


@fast_path
def sample(
    logits: Tensor,
    *,
    seeds: Tensor,
    positions: int | Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    validate: bool = False,
    backend: str | None = None,
    out: Sample | None = None,
) -> Sample:
    """Draws a token for each row. It depends only on that row's logits, options, seed and position.

    `logprob` has the bits of `selected_logprob(logits, tokens, temperature=temperature)`, and
    `filtered_logprob` those of the same call once the logits below `cutoff` are set to `-inf`.
    A row with a NaN or `+inf`, or with no finite logit, gets the token -1 and NaN for the rest.

    Each option is a number, or a tensor with one value for each row. The filters apply in the order
    below, and keep every token that ties with one that they keep.

    Args:
        logits: `[..., V]` in float32, bfloat16 or float16.
        seeds: integers, one for each row. Give each sequence its own.
        positions: where each token will stand in its sequence.
        temperature: divides the logits. 0 takes the first largest logit, and scores it at
            temperature 1 with no filter.
        top_k: keeps the k largest logits. 0 or less keeps all.
        top_p: of those, keeps the fewest that have this share of their probability. 1 keeps all.
        min_p: keeps tokens with at least this share of the largest probability. 0 keeps all.
        validate: on a GPU, wait and raise for a bad value in an option; else its row is NaN.
        backend: "cuda", "triton" or "reference". None takes the fastest.
        out: where to write the result.
    """
    check_logits(logits)
    refuse_dtensor("logits", logits, WHOLE_ROWS)
    call = Draw(
        logits.detach() if logits.requires_grad else logits,
        integer_rows("seeds", seeds, logits),
        *integer_option("positions", positions, logits),
        *float_option("temperature", temperature, logits, MAX_SCALE),
        *integer_option("top_k", 0 if top_k is None else top_k, logits),
        *float_option("top_p", 1.0 if top_p is None else top_p, logits, 1.0),
        *float_option("min_p", 0.0 if min_p is None else min_p, logits, 1.0),
        top_k is not None or top_p is not None or min_p is not None,
        check_flag("validate", validate),
    )
    return Sample(*_SAMPLE(call, backend, _checked_out(out, logits)))


def _checked_out(out: Any, logits: Tensor) -> tuple[Tensor, ...]:
    if out is None:
        return ()
    layouts = [(logits.shape[:-1], dtype) for dtype in RESULT_DTYPES]
    return checked_out_fields(out, Sample, layouts, logits.device)
