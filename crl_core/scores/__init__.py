"""Estimators of the score difference between each interventional environment and the observational one."""
