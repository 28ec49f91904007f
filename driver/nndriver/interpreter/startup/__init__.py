"""`nndriver exec` puts this folder on PYTHONPATH, so Python imports its `sitecustomize`."""
