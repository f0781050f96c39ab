"""Beat selection and the global and regional measures, as batched tensor code."""
