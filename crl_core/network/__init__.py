"""The network between perturbed genes, from the shifts of their means, and its edges between programs."""
