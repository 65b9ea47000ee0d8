"""One rank's part in a pass that several machines share. Imported only in a cluster."""
