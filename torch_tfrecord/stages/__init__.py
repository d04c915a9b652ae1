"""The engine: a chain of stages, each of which makes chunks of items from the chunks of the one before."""
