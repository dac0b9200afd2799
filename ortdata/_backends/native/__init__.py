"""The native back end: runs of nodes become regions, each of which is one node of our library."""
