"""The parts of `des find`: stochastic bisection for the value of a key at a threshold."""
