"""Neural networks that several methods share."""
