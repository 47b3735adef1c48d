"""What separate releases of core and the operators can count on."""

import ast
import graphlib
import subprocess
import sys

import core_api

SOURCES = [*core_api.ROOT.glob("packages/*/src"), core_api.ROOT / "shared/src"]


def test_every_name_that_an_operator_imports_from_core_is_pinned():
    """After an addition, run `python tools/core_api.py`."""
    assert core_api.imported_names() - core_api.pinned_names() == set()


def test_core_keeps_each_pinned_name_and_signature():
    """A line may only gain optional arguments."""
    pinned = core_api.PINNED.read_text().splitlines()
    assert list(core_api.described(core_api.pinned_names())) == pinned


def test_importing_an_operator_loads_no_test_code():
    operators = [path.name for source in SOURCES for path in source.glob("samebits/[a-z]*")]
    program = f"""
import sys, {", ".join(f"samebits.{name}" for name in operators)}
words = ("testing", "suite", "cases", "oracle", "samples", "benchmarks")
assert not [x for x in sys.modules if x.startswith("samebits") and x.endswith(words)]
assert samebits.core.testing.assert_same_bits
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def imports_by_module():
    """With those inside functions and under TYPE_CHECKING, which only hide a circle."""
    paths = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for source in SOURCES
        for path in source.rglob("*.py")
    }
    return {
        module: {
            f"{node.module}.{x.name}" if f"{node.module}.{x.name}" in paths else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("samebits")
            for x in node.names
        }
        for module, path in paths.items()
    }


def test_imports_go_one_way():
    imports = imports_by_module()
    graphlib.TopologicalSorter(imports).prepare()  # raises for a circle
    for module, others in imports.items():
        package, imported = module.split(".")[1], {other.split(".")[1] for other in others}
        if package == "models":
            assert "vllm" not in imported, module
        elif package != "vllm":
            assert imported <= {package, "core"}, module
