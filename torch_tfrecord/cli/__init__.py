"""The command `torch-tfrecord`, which never imports torch.

main.py lists the subcommands, and the other files are named after the one or two that they hold. inputs.py has the
flags that they share, output.py prints their results, and preview.py decodes samples for `head` and `inspect`.
"""
