"""Evaluations to a good result: a study against tuned RLOO, Optuna's TPE and annealing."""
