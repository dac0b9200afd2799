"""Rewrites of the forward graph, before it is differentiated."""
