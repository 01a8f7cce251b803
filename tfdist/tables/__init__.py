"""Reading a file or a frame into subjects and a feature matrix. Needs pandas, not Keras."""
