"""The stages that CLIMB has of its own, and its stored model."""
