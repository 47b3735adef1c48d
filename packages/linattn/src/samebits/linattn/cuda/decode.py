"""A call that continues the sequences in a cache."""

from samebits.core.cuda import launch
from samebits.linattn.calls import Append, Appended, slot_count
from samebits.linattn.cuda.fields import _C, array_fields, call_fields, scan_fields, token_fields
from samebits.linattn.cuda.scans import prepared_fields


def append(call: Append, out: Appended) -> None:
    inputs = call_fields(call)
    cache = {
        "lengths": call.lengths,
        "length_stride": call.lengths.stride(0),
        "slots": array_fields(call.slots),
        "slot_count": slot_count(call),
        "k": token_fields(call.held_k),
        "v": token_fields(call.held_v),
        "g": token_fields(call.held_g),
        "b": token_fields(call.held_b),
    }
    scan = scan_fields(call.states, out.final_state, inputs["v"], out.output)
    scan["prepared"] = prepared_fields(call, inputs)
    launch(_C.append, call.q, call=inputs, cache=cache, scan=scan)
