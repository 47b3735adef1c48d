"""One call makes a whole model's results the same in rollout and in training."""

from samebits.models.drift import DriftReport, find_drift
from samebits.models.fingerprints import fingerprint
from samebits.models.handle import ModelPatch, UncoveredWarning
from samebits.models.patching import patch

__all__ = ["DriftReport", "ModelPatch", "UncoveredWarning", "find_drift", "fingerprint", "patch"]
