"""Migrations of what earlier releases stored: a module for each format."""
