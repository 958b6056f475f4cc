ENGINES: dict[str, tuple[str, str]]
"""Each version of torch that is served: its commit, and its engine's folder under `_engines`."""
