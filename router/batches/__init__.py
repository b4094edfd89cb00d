"""OpenAI's Batch API: uploaded files, and the jobs that run them."""
