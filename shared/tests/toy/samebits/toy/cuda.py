from samebits.toy.reference import multiply  # noqa: F401


def unsupported(call):
    return "x is wider than 10" if call.x.shape[-1] > 10 else None
