"""Computes elements ahead of time, in threads or processes."""
