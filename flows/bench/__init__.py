"""The benchmarks: one module a suite, named for it, and the demo's score.

They share `runner` (seeds, cached trials and tables), `stages` (the pipeline on a data set) and `truth`.
"""
