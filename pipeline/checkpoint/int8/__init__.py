"""The int8 trunk: a lossy copy of the large trunk matrices, made once and kept beside the model."""
