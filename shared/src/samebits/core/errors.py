"""The errors and warnings that are samebits' own. Bad arguments raise TypeError or ValueError."""


class BackendError(RuntimeError):
    """The backend that has to run a call can't."""


class QualificationError(BackendError):
    """Strict mode has no valid proof for the backend that would run."""


class FallbackWarning(UserWarning):
    """A call on an accelerator ran on the slow reference."""
