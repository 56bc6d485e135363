"""The command line. It imports little until a command runs, so that `--help` is quick."""
