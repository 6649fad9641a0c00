"""The stores that stages leave for each other."""
