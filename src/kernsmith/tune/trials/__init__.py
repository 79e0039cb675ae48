"""Who builds and runs candidates: builders, runners, their worker processes, and the fleet of one call."""
