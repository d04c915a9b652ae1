"""The command `torch-tfrecord`, which never imports torch.

main.py lists the subcommands, and each is in the file that bears its name. inputs.py has the flags that they share,
and output.py prints their results.
"""
