"""Ways to draw categorical outcomes, shared by distributions and estimators."""
