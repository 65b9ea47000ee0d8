"""Opening a model: its config, its files on the drives or the Hub, and its int8 trunk."""
