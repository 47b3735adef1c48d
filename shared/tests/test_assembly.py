"""The reader of machine code, on the shape of the fault that it was written for."""

from types import SimpleNamespace

import pytest

from samebits.core import BackendError, assembly

BASE = ["S2UR UR4, SR_CgaCtaId", "@UP0 USGXT.U32 UR6, UR4, 0xe"]
DESCRIPTOR = [
    "UIADD3 UR22, UP2, UR6, 0x40, URZ",
    "UIADD3.X UR23, URZ, -0x7fffffe0, URZ, UP2, !UPT",
    "UIADD3.64 UR30, UR22, 0x40, URZ",
    "UIADD3 UR8, UR31, 0x1, URZ",
    "HGMMA.64x32x16.F32 R40, gdesc[UR20].tnspB, R40",
]


def listing(instructions):
    return "\n".join(f"   /*{16 * at:04x}*/   {text} ;" for at, text in enumerate(instructions))


def test_a_descriptor_computed_before_its_address_is_found():
    assert assembly.sums_of_unwritten_registers(listing(BASE + DESCRIPTOR)) == []
    assert assembly.sums_of_unwritten_registers(listing(DESCRIPTOR + BASE)) == DESCRIPTOR[:1]


def test_a_faulty_variant_raises_at_every_launch(monkeypatch):
    class Compiled:
        def __init__(self):
            self.name, self.asm = "kernel", {"cubin": b""}
            self.metadata = SimpleNamespace(target=SimpleNamespace(arch=90))

    monkeypatch.setattr(assembly, "cuobjdump", lambda *_: listing(DESCRIPTOR + BASE))
    compiled = Compiled()
    for _ in range(2):
        with pytest.raises(BackendError, match=r"miscompiled kernel.*TRITON_PTXAS_PATH"):
            assembly.check_assembly(compiled)
