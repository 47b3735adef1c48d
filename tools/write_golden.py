"""Writes an operator's golden hashes from its CPU reference.

New cases are added. A hash may change or go only together with the contract's number.
"""

import argparse
import json

import torch
from release import changed_cases

from samebits.core import use_backend
from samebits.core.check import hashes_of
from samebits.core.suite import Suite, installed_suites


def write_golden(suite: Suite) -> None:
    if suite.golden is None:
        raise SystemExit(f"{suite.operator.name} isn't portable, so it has no golden hashes")
    with use_backend("reference"):
        cases = {
            case.name: hashes_of(case.evaluate(case.inputs_on(torch.device("cpu"))))
            for case in suite.cases
        }
    golden = {"contract": suite.operator.contract, "cases": cases}
    old = json.loads(suite.golden.read_text()) if suite.golden.exists() else golden
    if changed := changed_cases(old, golden):
        raise SystemExit(f"bits changed under contract {golden['contract']}: {', '.join(changed)}")
    suite.golden.write_text(json.dumps(golden, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator")
    write_golden(*installed_suites([parser.parse_args().operator]))
