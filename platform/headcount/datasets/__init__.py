"""Discovering labelled datasets, validating their labels, and converting them to rows of the density table."""
