"""Finds a known fault of the assembler in machine code.

Where one shared-memory address feeds `wgmma` operands of two swizzle widths, ptxas 12.8 (in Triton
3.6) sometimes computes a descriptor before the address. The product is then silently wrong.
"""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import triton

from samebits.core.errors import BackendError

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\S+) ([^;]*);")
_DESTINATION = re.compile(r"(?:U?P\w+, )?UR(\d+)")


def cuobjdump(option: str, binary: Path) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, option, str(binary)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def sums_of_unwritten_registers(sass: str) -> list[str]:
    """One kernel's uniform additions that read a register before any instruction writes it."""
    written: set[int] = set()
    faults = []
    for name, operands in _INSTRUCTION.findall(sass):
        if not (destination := _DESTINATION.match(operands)):
            continue
        sources = set(map(int, re.findall(r"UR(\d+)", operands[destination.end() :])))
        if name.startswith("UIADD3") and not sources <= written:
            faults.append(f"{name} {operands.strip()}")
        first, count = int(destination[1]), 2 if ".64" in name or ".WIDE" in name else 1
        written.update(range(first, first + count))
    return faults


@cache
def _faults_of(compiled: Any) -> list[str]:
    if compiled.metadata.target.arch != 90:
        return []
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        return sums_of_unwritten_registers(cuobjdump("-sass", binary))


def check_assembly(compiled: Any) -> None:
    """Raises if the variant that a `Kernel` returned has the fault. Each is read once."""
    if compiled is not None and (faults := _faults_of(compiled)):
        raise BackendError(
            f"ptxas miscompiled {compiled.name} for this shape ({faults[0]}), so its results are "
            "wrong; set TRITON_PTXAS_PATH to the ptxas of CUDA 13.1 or later"
        )
