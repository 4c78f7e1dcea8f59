"""Counting the people who cross a line."""
