"""Python's part of checkpoints, and the readers of other libraries' formats."""
