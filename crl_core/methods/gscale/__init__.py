"""GSCALE-I: causal variables behind a nonlinear mixing, from two hard interventions on each."""
