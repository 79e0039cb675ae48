"""The tuner: strategies, cost models, task schedulers, measurement, and the database of what was measured."""
