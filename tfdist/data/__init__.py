"""Arrays, tables, tf.data, TFDS and generators, turned into global batches."""
