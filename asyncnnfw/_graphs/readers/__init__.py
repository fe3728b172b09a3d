"""One module for each file format, which gives a ModelGraph and reads the weights only if asked."""
