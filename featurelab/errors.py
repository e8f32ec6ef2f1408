"""The user-facing exception type."""


class FeaturelabError(ValueError):
    """An error for an invalid input or a failed step.

    The message is one line that states the cause, followed by the corrective action.
    """


def format_error_cause(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated to 300 characters.

    If the message is empty, return the class name of `error`.
    """
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
