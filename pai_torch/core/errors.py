"""The errors that the commands report in one line, without a traceback."""


class InputError(ValueError):
    """An argument or a file is invalid. The message names the cause."""


class NumericalError(RuntimeError):
    """A computation gave no trustworthy result."""


class ConvergenceError(NumericalError):
    """An iterative solver did not reach its tolerance."""


class NonFiniteError(NumericalError):
    """A computation produced NaN or infinity."""


class ConvergenceWarning(UserWarning):
    """A fit returned a result, but its diagnostics say that the result may be wrong."""
