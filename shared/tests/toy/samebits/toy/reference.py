def multiply(call, out):
    out.y.copy_(call.x * (call.x if call.other is None else call.other))
