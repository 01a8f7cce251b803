"""A TensorFlow step as a pure function that JAX can place on a mesh."""
