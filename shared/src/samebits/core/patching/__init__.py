"""Puts samebits' operators into a framework's objects, and takes them out again.

An integration lists `Site`s and calls `install`. In a model, a replacement is an attribute of one
module, so classes, parameters and other models stay as they are.
"""

from samebits.core.patching.children import call_through as call_through
from samebits.core.patching.children import child_sites as child_sites
from samebits.core.patching.children import enclosing_kernel_sites as enclosing_kernel_sites
from samebits.core.patching.children import has_user_hooks as has_user_hooks
from samebits.core.patching.children import unwrapped as unwrapped
from samebits.core.patching.handle import Patch
from samebits.core.patching.handle import compose as compose
from samebits.core.patching.handle import install as install
from samebits.core.patching.handle import own_forward as own_forward
from samebits.core.patching.probe import computes as computes
from samebits.core.patching.replacements import Method
from samebits.core.patching.replacements import patched_methods as patched_methods
from samebits.core.patching.replacements import runs_own_code as runs_own_code
from samebits.core.patching.sites import PatchError
from samebits.core.patching.sites import Site as Site
from samebits.core.patching.sites import Wrapper as Wrapper
from samebits.core.patching.sites import function_site as function_site
from samebits.core.patching.sites import modules_of as modules_of
from samebits.core.patching.source import digest as digest
from samebits.core.patching.source import known_digest as known_digest
from samebits.core.patching.stand_ins import Stub as Stub
from samebits.core.patching.stand_ins import isolated as isolated
from samebits.core.patching.stand_ins import stand_in as stand_in
from samebits.core.patching.stand_ins import stand_in_key as stand_in_key

__all__ = ["Patch", "PatchError"]

_Method = Method  # its name in models that version 0.1 pickled
