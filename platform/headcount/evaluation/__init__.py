"""Scoring counts against labelled heads."""
