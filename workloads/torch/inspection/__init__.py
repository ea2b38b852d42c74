"""Inference of how a PyTorch module is called and trained, by running it on a few batches."""
