"""Steps on the TensorFlow backend: on one device, on replicas, or bridged to a JAX mesh."""
