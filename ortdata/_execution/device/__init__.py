"""Training on a device with memory of its own."""
