"""Langevin sampling of many densities at once, on NumPy arrays or PyTorch tensors."""
