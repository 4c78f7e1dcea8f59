"""Batch jobs on Ray: counting, preprocessing and training. Ray is imported only when a job has work to schedule."""
