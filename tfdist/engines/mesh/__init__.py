"""Running a pure step on a mesh of JAX devices, for models of either backend."""
