"""One vision-language model on one device, with its own caches."""
