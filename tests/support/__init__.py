"""Factories, servers and process helpers that tests share."""
