"""The failures that the gateway treats differently from others."""

from powerd.errors import PowerError


class TransientError(PowerError):
    """No answer, or too busy. Asking again may work."""


class LoginError(PowerError):
    """The user name or password was refused. Asking again may lock the account."""
