"""Checks of the installation, the machine, the drives and a model, each with its remedy."""
