"""The estimators, by family. `gradmill_engine.interface` says what they are made of."""
