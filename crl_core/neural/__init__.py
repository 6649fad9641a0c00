"""The one training loop, and the networks that several methods share."""
