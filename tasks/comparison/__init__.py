"""Two finished runs side by side. It reads results folders and not stores, so it is no stage."""
