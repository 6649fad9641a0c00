"""A run's figures: described once, and drawn by Plotly in the report and by Matplotlib elsewhere."""
