"""Lets a replaced forward use a child's parameters, which may exist only while it is called."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo

from samebits.core.patching.handle import install, own_forward
from samebits.core.patching.replacements import FUNCTION_KEYWORD, Method, runs_own_code
from samebits.core.patching.sites import PatchError, Site, modules_of, record_name

Result = TypeVar("Result")

# Where PyTorch's wrappers keep the module that they pass a call on to.
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
_HARMLESS_HOOKS = ("torch.distributed.fsdp", "samebits.")


def call_through(
    child: nn.Module, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Returns `function(module, *args, **kwargs)`, run in the place of the child's forward.

    The call goes through `child(...)`, so every hook and wrapper runs: FSDP gathers the parameters
    and reduces their gradients, accelerate loads them, a checkpoint wrapper runs `function` again
    in backward, and PEFT chooses the adapter's copy. `module` is the one inside the wrappers. The
    function travels as a keyword, so threads and torch.compile see no changing state.

    - Use the parameters inside `function`, and return tensors or a tuple of them. A parameter is
      freed after the call, so return a clone of a small one if it is needed outside.
    - Pass tensors as arguments, the child's usual input first. Hooks move and cast them, and FSDP
      and reentrant checkpointing follow their gradients.
    - Install `child_sites` with the patch. Without that, the first call that meets a hook or a
      wrapper opens the child for good, which breaks a compiled graph and changes no result.
    - `function` stands for the whole forward, so check what `unwrapped(child)` holds: a LoRA layer
      is not looked into. A user's hook sees `function`'s result: see `has_user_hooks`.
    """
    modules = unwrapped(child)
    if modules[0] is child and not _is_hooked(child):
        return function(child, *args, **kwargs)
    for module in modules:
        if not (torch.compiler.is_compiling() and hasattr(module, record_name("forward"))):
            _open(module)
    return child(*args, **kwargs, **{FUNCTION_KEYWORD: function})


def child_sites(prefix: str, child: nn.Module) -> list[Site]:
    """The sites that open a child to `call_through`. `prefix` is its path, with the last dot.

    The child's own calls compute what they did, and the handle doesn't list it.
    """
    return [Site(f"{prefix}forward", each, "forward", own_forward, {}) for each in unwrapped(child)]


def enclosing_kernel_sites(model: nn.Module, sites: Iterable[Site]) -> list[Site]:
    """The sites that keep Hub kernels from bypassing `sites`, by taking a module around them."""
    owners = {id(site.owner) for site in sites}
    return [
        Site(f"{prefix}forward", module, "forward", own_forward, {})
        for prefix, module in modules_of(model)
        if hasattr(type(module), "kernel_layer_name")
        and runs_own_code(module, "forward")
        and any(id(part) in owners for part in module.modules())
    ]


def unwrapped(child: nn.Module) -> list[nn.Module]:
    """The child, or if it is a wrapper, each module that it may pass a call on to."""
    return [module for module in _layers(child) if not _wrapped(module)]


def has_user_hooks(child: nn.Module) -> bool:
    """Whether a hook other than FSDP's and ours may read or change the child's input or output.

    If so, a function that computes more than the child does can't stand for it: call the child.
    """
    for module in _layers(child):
        for hooks in _hooks(module):
            for hook in hooks.values():
                if not getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS):
                    return True
    return False


def _wrapped(module: Any) -> list[nn.Module]:
    children = module._modules
    if "original_module" in children and "modules_to_save" in children:  # PEFT's
        return [children["original_module"], *children["modules_to_save"].values()]
    return [children[name] for name in _WRAPPED if name in children]


def _layers(module: nn.Module) -> list[nn.Module]:
    return [module, *(each for inner in _wrapped(module) for each in _layers(inner))]


def _hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def _is_hooked(module: nn.Module) -> bool:
    is_wrapped = "forward" in module.__dict__ and not isinstance(module.forward, Method)
    return is_wrapped or any(len(hooks) > 0 for hooks in _hooks(module))


@_disable_dynamo  # unlike `torch.compiler.disable`, it doesn't import Dynamo until called
def _open(module: nn.Module) -> None:
    prefix, forward = f"{type(module).__name__}.", vars(module).get(record_name("forward"))
    if forward is None:
        install(child_sites(prefix, module), wanted="child")
    elif not forward.reachable():
        raise PatchError(f"{prefix}forward was replaced by other code, which a patch would bypass")
