"""Counting over HTTP: a FastAPI gateway in front of replicas on Ray Serve."""
