"""The Pyro programs of the estimators."""
