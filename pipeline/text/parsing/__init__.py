"""The parts from which a chat format builds the parser of its replies."""
