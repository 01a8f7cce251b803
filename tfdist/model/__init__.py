"""What tfdist needs to know of a Keras model, and its forward pass as a pure function."""
