"""The papers' trials: simulate, fit, and compare with the truth."""
