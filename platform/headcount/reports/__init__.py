"""HTML and CSV reports of counts and evaluations."""
