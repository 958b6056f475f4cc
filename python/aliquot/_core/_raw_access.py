"""Python code that reaches a prepared weight's memory with no operator."""


def allow_from_now_on() -> None:
    """Called by `prepare`."""
