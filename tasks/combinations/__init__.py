"""What the stages `extrapolate` and `evaluate` share between cells and condition summaries."""
