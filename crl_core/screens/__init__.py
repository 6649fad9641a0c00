"""The statistics of perturbation screens: normalisation, tests of effect, programs and checks."""
