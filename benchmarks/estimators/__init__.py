"""Every estimator: its time, what it learns, and its error."""
