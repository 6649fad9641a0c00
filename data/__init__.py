"""Where data comes from and rests.

Each part imports only those before it: `vocabulary`, `readers`, `labels`, `screen`, `cache`, `results`,
`simulated`.
"""
