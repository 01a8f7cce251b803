"""The engines of the TensorFlow backend: `single` and `mirrored`."""
