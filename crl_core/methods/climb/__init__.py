"""CLIMB (Kori et al.): causal factors, their graph and counterfactuals from observations alone."""
