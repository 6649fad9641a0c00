"""The one training loop, the one hold-out split, and the networks that several methods share."""
