"""The merge gate: reports and coverage data from any number of jobs, held to a project's thresholds."""
