"""Reading input files, for training data, traces and logs."""
