"""The fork server, its children, and the pipes to them."""
