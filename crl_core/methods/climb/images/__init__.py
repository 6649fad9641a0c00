"""CLIMB on images: the paper's data sets, the networks, and the default fit."""
