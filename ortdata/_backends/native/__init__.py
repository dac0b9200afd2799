"""The native target: runs of nodes become regions, each of which is one node of our library."""
