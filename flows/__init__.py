"""Gene programs, their causal graph and predicted combinations from a Perturb-seq screen."""
