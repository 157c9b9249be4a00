"""One module for each published estimator. `gradmill_engine.method` says what they are made of."""
