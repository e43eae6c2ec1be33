"""Case documents: ``<op>-test-cases.md`` read, its cases run on a rank, and each judged against the reference."""
