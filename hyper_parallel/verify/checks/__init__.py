"""The checks. Each plans the cases of one kind of target and says what a rank does; they share the rest."""
