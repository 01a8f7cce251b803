"""The one loop that drives every engine, with its callbacks and progress."""
