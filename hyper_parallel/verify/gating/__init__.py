"""The merge gate: reports and coverage data from any number of jobs, checked against a project's thresholds."""
