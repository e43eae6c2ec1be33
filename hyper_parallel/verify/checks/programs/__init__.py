"""A whole distributed script, checked against itself on one rank."""
