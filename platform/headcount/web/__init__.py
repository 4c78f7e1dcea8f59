"""HTTP infrastructure that `serve` and `watch` share: the listener, access control and error responses."""
