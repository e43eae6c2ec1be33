"""Layout replay: enumerate cases, run them on simulated ranks, judge the results, and explain what failed."""
