"""Evaluation of a PyTorch module on the training and test sets, in bounded memory."""
