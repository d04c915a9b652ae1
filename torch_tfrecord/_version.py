"""The release, apart from the package root so that the command can name it without leading to torch."""

__version__ = "2.0.0"
