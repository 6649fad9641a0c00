"""The parts of the stages preprocess, effects and programs."""
