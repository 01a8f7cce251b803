"""The proof of where the rows of a batch are in a traced TensorFlow step."""
