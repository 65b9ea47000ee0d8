"""How the processes talk: sockets, messages, the shared ring, and starting a child."""
