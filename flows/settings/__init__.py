"""Settings, typed and validated once."""
