"""`inspect_vllm` puts this folder on PYTHONPATH, so that Python runs its `sitecustomize`."""
