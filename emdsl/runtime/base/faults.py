"""The two ways in which a fit can fail."""


class InputError(ValueError):
    """A fault in the data or the options. The command line exits with status 2."""


class FitError(RuntimeError):
    """No valid fit exists. The command line exits with status 1."""
