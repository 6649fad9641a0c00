"""The mathematics of crlflow: arrays in, named results out."""
