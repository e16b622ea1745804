"""Intercepting torch: the patches, the function mode, loaders and saves."""
