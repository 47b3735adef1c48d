"""verl imports this module in each process, if VERL_USE_EXTERNAL_MODULES names it."""

from samebits.models.integrations.verl import patch

patch(on_uncovered="raise")
