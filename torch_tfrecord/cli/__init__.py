"""The command `torch-tfrecord`, which never imports torch.

main.py lists the subcommands, common.py has what they share, and the other files are named after the one or two that
they hold.
"""
