"""The parts of the report stage: findings, result files, drawings and the page."""
