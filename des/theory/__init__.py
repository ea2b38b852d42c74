"""DuDe's convergence theory: empirical checks of its bounds, and the step size of its theorem."""
