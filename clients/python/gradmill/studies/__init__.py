"""Studies: the evaluations of one reward function, and a search for its best row."""
