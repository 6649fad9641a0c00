"""The stages that GSCALE-I has its own modules for."""
