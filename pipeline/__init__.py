"""Run the full Kimi K3 by streaming its experts from SSDs."""
