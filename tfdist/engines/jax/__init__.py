"""Steps on the JAX backend: the one-device step, which XLA partitions over a mesh."""
