"""The router process: which slot holds what, and which drive reads it when."""
