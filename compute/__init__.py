"""Model families, backends and the compute process."""
