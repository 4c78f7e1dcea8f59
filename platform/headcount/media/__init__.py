"""Discovery, loading and decoding of images, archives and videos."""
