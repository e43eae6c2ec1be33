"""The one way from a command's targets to its report, for every command and host: load, select, plan, run, report."""
