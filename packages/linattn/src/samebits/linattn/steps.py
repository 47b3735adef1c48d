"""The steps as core runs them, and their gradient."""

from torch import Tensor

from samebits.core.layout import contiguous
from samebits.core.op import Backward, Gradient, Op, Step
from samebits.linattn import calls
from samebits.linattn.calls import Attend, Attended, AttendGrad, InputGrads
from samebits.linattn.checks import check_values
from samebits.linattn.contract import LINATTN, RULES


def _input_gradients(backward: Backward[Attend, Attended]) -> dict[str, Tensor | None]:
    call, out, grads = backward.call, backward.out, backward.grads
    found = backward.run(
        AttendGrad(
            **{name: getattr(call, name) for name in calls.SHARED_FIELDS},
            initial_state=call.initial_state,
            saved_states=out.saved_states,
            saved_updates=out.saved_updates,
            grad_output=call.v.new_zeros(call.v.shape) if grads.output is None else grads.output,
            grad_final_state=contiguous(grads.final_state),
        )
    )
    return {name: grad for name, grad in found._asdict().items() if name in backward.needs}


_GRADIENT = Gradient(
    Step("attend_backward", calls.allocate_input_grads),
    _input_gradients,
    saves=(*InputGrads._fields, "cu_seqlens", "saved_states", "saved_updates"),
    constants=("checkpoint_states", "checkpoint_offsets", "saved_states", "saved_updates"),
)
_ATTEND = Step("attend", calls.allocate_attended, check_values)
_APPEND = Step("append", calls.allocate_appended, check_values, mutates=calls.CACHE_FIELDS)

ATTEND = {rule: Op(LINATTN, rule, _ATTEND, _GRADIENT) for rule in RULES}
APPEND = {rule: Op(LINATTN, f"cached_{rule}", _APPEND) for rule in RULES}
