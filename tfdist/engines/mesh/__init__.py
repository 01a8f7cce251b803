"""Running a pure step on a mesh of JAX's devices, for models of either backend."""
