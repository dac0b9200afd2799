"""Raw columns to numbers, as nodes of the model, and the statistics that those nodes hold."""
