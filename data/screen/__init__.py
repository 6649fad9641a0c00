"""From a reader's source and its labels to a screen."""
