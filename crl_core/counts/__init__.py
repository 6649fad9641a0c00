"""From noisy counts to programs and edges: the factor model, the responder model and their checks."""
