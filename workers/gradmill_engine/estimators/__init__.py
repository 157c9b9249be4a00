"""One module for each estimator. `gradmill_engine.interface` says what they are made of."""
