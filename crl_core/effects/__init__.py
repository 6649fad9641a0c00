"""Which perturbations do anything, and to which genes."""
