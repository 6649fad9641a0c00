"""Predicting combinations of perturbations from the singles, and scoring the predictions."""
