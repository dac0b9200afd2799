"""The user's file, in and out."""
