"""The subcommands of `aliquot`."""
