"""The stages for condition summaries, which hold one row a condition."""
