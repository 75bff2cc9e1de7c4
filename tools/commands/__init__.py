"""One module for each subcommand of `afe`."""
