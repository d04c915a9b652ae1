"""The command `torch-tfrecord`. Each subcommand is a module with `add_arguments` and `run`."""
