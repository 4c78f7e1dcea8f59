"""Counting live cameras: stream readers, scheduling, alerts, and the feeds that publish them."""
