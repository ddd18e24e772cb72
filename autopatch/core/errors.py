"""The error that users see, and the signals by which a patch says that it does not apply."""


class AutopatchError(RuntimeError):
    """A bad variable or pin, or a warning that AUTOPATCH_STRICT made an error."""

    __module__ = "autopatch"  # tracebacks and pickles use the public name


class NotNeeded(Exception):
    """Upstream does not have the fault that the patch mends."""


class Declined(Exception):
    """Upstream lacks the shape that the patch expects."""


class Unsuitable(Declined):
    """The patch only saves time, and does not suit this program. That is no cause for a warning."""
