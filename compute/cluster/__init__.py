"""One rank's part in a pass that several machines share. Only a rank imports it."""
