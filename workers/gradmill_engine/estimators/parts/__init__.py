"""What several estimators are built from."""
