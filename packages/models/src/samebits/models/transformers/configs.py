"""Switches one model to our attention, though other models may share its config."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from samebits.models.transformers.attention import IMPLEMENTATION

_SETTING = "_attn_implementation_internal"  # the public setter would reach a vision tower's too


class OwnConfigs:
    """Gives `root`'s modules copies of their configs. Those in `backbone` name our attention."""

    def __init__(self, root: nn.Module, backbone: nn.Module) -> None:
        memo: dict[int, Any] = {}
        self._originals = [(x, x.config) for x in root.modules() if _has_config(x)]
        for module, config in self._originals:
            module.config = copy.deepcopy(config, memo)
        self._copies = [module.config for module, _ in self._originals]
        for module in filter(_has_config, backbone.modules()):
            vars(module.config)[_SETTING] = IMPLEMENTATION

    def give_back(self) -> None:
        """The originals get what has changed in the meantime, such as a resized vocabulary."""
        for (module, original), used in zip(self._originals, self._copies, strict=True):
            vars(original).update(
                (name, value)
                for name, value in vars(used).items()
                if not isinstance(value, PreTrainedConfig)
                and not (name == _SETTING and value == IMPLEMENTATION)
            )
            module.config = original


def _has_config(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), PreTrainedConfig)
