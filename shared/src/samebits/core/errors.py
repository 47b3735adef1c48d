"""The errors and warnings that are samebits' own. Bad arguments raise TypeError or ValueError."""


class BackendError(RuntimeError):
    """A call can't run on the backend that it must use.

    That is the one named by `backend=`, `use_backend` or `SAMEBITS_BACKEND`, or any under `strict`.
    The message gives the reason, such as a missing extension or an unsupported dtype.
    """


class QualificationError(BackendError):
    """Under `strict`, a call would use a backend that hasn't been checked on this machine.

    Run `samebits check --qualify`, and again after an upgrade.
    """


class FallbackWarning(UserWarning):
    """A call on a GPU or another accelerator ran on the slow reference. The message says why."""


class ArgumentTypeError(TypeError, ValueError):
    """A wrong type of option. Some operators have raised ValueError for it, so it is one too."""


class DTensorError(TypeError, NotImplementedError):
    """A DTensor where none is supported. It is also what torch raises for such an operator."""
