"""Sends a function's calls to the plugin, under whatever name they are made."""
