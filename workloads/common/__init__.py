"""Code that every package may import: errors, config types, units and random numbers."""
