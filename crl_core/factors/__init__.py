"""From a cell's values to a few coordinates, with their measurement noise."""
