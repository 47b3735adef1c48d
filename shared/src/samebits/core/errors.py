"""The errors and warnings that are samebits' own. Bad arguments raise TypeError or ValueError."""


class BackendError(RuntimeError):
    """The backend that has to run a call can't."""


class QualificationError(BackendError):
    """Strict mode has no valid proof for the backend that would run."""


class FallbackWarning(UserWarning):
    """A call on an accelerator ran on the slow reference."""


class ArgumentTypeError(TypeError, ValueError):
    """A wrong type of option. Some operators have raised ValueError for it, so it is one too."""


class DTensorError(TypeError, NotImplementedError):
    """A DTensor where none is supported. It is also what torch raises for such an operator."""
