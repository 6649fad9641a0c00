"""From raw values to the cells that count, every gene's score under every perturbation, and components."""
