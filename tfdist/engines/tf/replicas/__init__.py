"""One program that every replica runs, made from the graph of the one-device step."""
