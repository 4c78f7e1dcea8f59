"""Starting or joining Ray, and planning the resources of workers."""
