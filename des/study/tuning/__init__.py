"""Hyperparameter tuning: ranking step sizes, and searching for the best one."""
