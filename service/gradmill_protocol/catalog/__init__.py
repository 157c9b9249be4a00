"""What each estimator serves, needs and costs."""
