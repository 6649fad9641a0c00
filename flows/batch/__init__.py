"""Many screens in one unattended run."""
