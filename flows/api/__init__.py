"""The jobs behind the commands and the Python API."""
