"""From a name or a file to targets. ``loader`` has what all hosts share, and each host has a subclass."""
