"""A reader for each image format. Each `read(data)` parses headers, and returns a `LazyImage`."""
