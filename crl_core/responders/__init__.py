"""The responder model: noisy coordinates, and cells that escape their perturbation."""
