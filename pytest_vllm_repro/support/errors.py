"""The ways in which work stops early. Each message names the cause and the fix."""


class ReproError(Exception):
    """Base of the errors that are shown as a message, without a traceback."""


class BadInput(ReproError, ValueError):
    """The user asked for something malformed or unknown."""


class Blocked(ReproError):
    """No fair trial is possible, for a reason that says nothing about vLLM."""


class Unavailable(ReproError):
    """Hardware or a feature is missing, so the test is skipped."""
