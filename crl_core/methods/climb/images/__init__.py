"""CLIMB on images: the networks, and the default fit."""
