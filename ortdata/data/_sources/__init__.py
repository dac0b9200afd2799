"""Arrays, HDF5 files, images and sequences as the first stage of a pipeline."""
