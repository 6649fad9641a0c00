"""GSCALE-I on pictures."""
