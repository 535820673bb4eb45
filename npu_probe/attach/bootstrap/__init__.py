"""`npu-probe run` puts this folder on PYTHONPATH, so it holds nothing but `sitecustomize`."""
