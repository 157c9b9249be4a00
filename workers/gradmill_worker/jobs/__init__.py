"""Running one job, whatever its kind."""
