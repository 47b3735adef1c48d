"""Audits every kernel without a GPU.

It fails on register spills, floating-point atomics in no fixed order, a known fault of ptxas, and
approximate instructions in a portable operator. CUDA kernels are read from the built extension, so
the real flags count. Triton kernels are compiled for sm_90 as the operator's cases and benchmarks
launch them. The cases also call each extension, which fails on a misnamed argument.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from samebits.core.assembly import cuobjdump, sums_of_unwritten_registers
from samebits.core.availability import has_backend, why_no_extension
from samebits.core.suite import Benchmark, Suite, installed_suites, tensors_of
from samebits.core.testing.offline import binding_only, compiling_only
from samebits.core.triton import Kernel

FLOAT_ATOMIC = re.compile(r"\b(?:atom|red|cp\.reduce)\.[\w.:]*\.b?f(?:16|32|64)\w*")
# The one exception: attention's backward adds dq by TMA, in turns. It waits for a counter, adds,
# waits until the sum is written, and only then raises the counter.
ORDERED_KERNEL = "ordered_backward_kernel"
ORDERED_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
TAKING_TURNS = ("ld.acquire.gpu", "cp.async.bulk.wait_group 0", "red.release.gpu")
# Read in PTX, since exact division and roots also use the approximate unit in machine code.
APPROXIMATE = re.compile(r"\b\w[\w.]*\.(?:approx|ftz)\b[\w.]*|\bdiv\.full[\w.]*")
USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)")


@dataclass(frozen=True)
class Audited:
    name: str
    registers: int
    faults: list[str]


def unordered_atomics(name: str, ptx: str) -> list[str]:
    atomics = FLOAT_ATOMIC.findall(ptx)
    if ORDERED_KERNEL in name and ORDERED_ADD in atomics and all(x in ptx for x in TAKING_TURNS):
        atomics.remove(ORDERED_ADD)
    return sorted(set(atomics))


def audit_binary(binary: Path, ptx: str, portable: bool) -> list[Audited]:
    """Every kernel in a cubin or shared library, for each architecture that it holds."""
    common, *entries = re.split(r"\.entry\s+", ptx)
    bodies = {re.split(r"\W", entry)[0]: common + entry for entry in entries}
    listings = re.split(r"Function : ", cuobjdump("-sass", binary)) if "wgmma" in ptx else []
    audited = []
    for name, registers, stack, local in USAGE.findall(cuobjdump("-res-usage", binary)):
        faults = [f"spills ({stack} B stack, {local} B local)"] if int(stack) or int(local) else []
        if name not in bodies:
            faults.append("has no PTX to read; build with a virtual architecture")
        body = bodies.get(name, "")
        faults += [f"floating-point atomic {op}" for op in unordered_atomics(name, body)]
        for listing in listings:
            if listing.startswith(f"{name}\n"):
                faults += [f"miscompiled: {x}" for x in sums_of_unwritten_registers(listing)]
        if portable:
            faults += [f"approximate {op}" for op in sorted(set(APPROXIMATE.findall(body)))]
        audited.append(Audited(name, int(registers), faults))
    return audited or [Audited(binary.name, 0, ["holds no kernel"])]


def audit_cuda(suite: Suite) -> list[Audited]:
    package = suite.operator.package
    if why := why_no_extension(package):
        return [Audited(f"{package}._C", 0, [why])]
    binary = Path(str(importlib.import_module(f"{package}._C").__file__))
    return audit_binary(binary, cuobjdump("-ptx", binary), suite.portable) + audit_binding(suite)


def audit_binding(suite: Suite) -> list[Audited]:
    """An operator in a subpackage also calls its parent's extension."""
    packages = {suite.operator.package, ".".join(suite.operator.package.split(".")[:2])}
    try:
        with binding_only(*(importlib.import_module(f"{name}._C") for name in packages)):
            for case in suite.cases:
                case.evaluate(case.inputs_on(torch.device("cpu")))
    except TypeError as error:
        return [Audited("the binding", 0, [str(error)])]
    return []


def audit_triton(suite: Suite) -> Iterator[Audited]:
    cpu = torch.device("cpu")
    with compiling_only() as variants:
        for case in suite.cases:
            case.evaluate(case.inputs_on(cpu))
        for benchmark in suite.benchmarks:
            launch_uninitialised(benchmark)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        for variant in variants:
            binary.write_bytes(variant.asm["cubin"])
            yield from audit_binary(binary, variant.asm["ptx"], suite.portable)
    for kernel in kernels_of(suite.operator.package) - set(variants.values()):
        yield Audited(kernel.name, 0, ["no case or benchmark launches it"])


def launch_uninitialised(benchmark: Benchmark) -> None:
    """Full-size shapes choose the tuned variants. Memory that is never touched costs nothing."""
    inputs = benchmark.inputs(torch.device("meta"))
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            make = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
            make = make if value.is_floating_point() else make.zero_()
            inputs[name] = make.requires_grad_(name in benchmark.differentiable)
        elif isinstance(value, torch.device):
            inputs[name] = torch.device("cpu")
    outputs = [x for x in tensors_of(benchmark.run(**inputs, backend="triton")) if x.requires_grad]
    if outputs:
        leaves = [inputs[name] for name in benchmark.differentiable]
        torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


def kernels_of(package: str) -> set[Kernel]:
    backend = importlib.import_module(f"{package}.triton")
    parts = pkgutil.walk_packages(getattr(backend, "__path__", []), f"{backend.__name__}.")
    modules = [backend, *(importlib.import_module(part.name) for part in parts)]
    return {x for module in modules for x in vars(module).values() if isinstance(x, Kernel)}


def report(name: str, verbose: bool, allow_spills: bool) -> bool:
    """Prints one operator's findings, and returns whether it is clean."""
    (suite,), lines, clean = installed_suites([name]), [], True
    for backend, audit in (("cuda", audit_cuda), ("triton", audit_triton)):
        if not has_backend(suite.operator.package, backend):
            continue
        kernels = list(audit(suite))
        faulty = [kernel for kernel in kernels if kernel.faults]
        most = max(kernel.registers for kernel in kernels)
        lines.append(
            f"{name} {backend}: {len(kernels)} kernels, at most {most} registers, "
            f"{len(faulty)} faulty"
        )
        for kernel in kernels if verbose else faulty:
            lines.append(
                "; ".join([f"  {kernel.name}: {kernel.registers} registers", *kernel.faults])
            )
        faults = [fault for kernel in faulty for fault in kernel.faults]
        clean = clean and all(allow_spills and fault.startswith("spills") for fault in faults)
    print(*lines, sep="\n", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="default: all")
    parser.add_argument("--verbose", action="store_true", help="list each kernel's registers")
    parser.add_argument("--allow-spills", action="store_true", help="list them, without failing")
    arguments = parser.parse_args()
    names = [suite.operator.name for suite in installed_suites(arguments.operators)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        audit = partial(report, verbose=arguments.verbose, allow_spills=arguments.allow_spills)
        clean = list(pool.map(audit, names))
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
