"""LSCALE-I: causal variables and their graph under linear mixing (Varici et al.)."""
