"""A Ray cluster as a site: an actor on each GPU, around the same judge as on one machine."""
