"""Schemas of the stored formats, configuration files and HTTP responses."""
