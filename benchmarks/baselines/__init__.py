"""Hand-written training loops and other simulators, against which speed is measured."""
