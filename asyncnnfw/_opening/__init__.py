"""From a model and options to a running pool: trials, padding and each device's policy."""
