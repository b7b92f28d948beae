"""Benchmarks and studies; run each as a module from the checkout."""
