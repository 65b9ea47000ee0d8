"""The ways in which a drive can hold a model."""
