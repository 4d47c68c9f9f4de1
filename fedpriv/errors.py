"""The two errors that callers are meant to catch."""


class InputError(ValueError):
    """A setting, file or argument cannot be used. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run that had started could not go on. Its folder holds what it had done so far."""
