"""Optimizers, local training and compression, as transformations of an update on the tape."""
