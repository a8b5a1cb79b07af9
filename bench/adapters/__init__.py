"""One entry point per benchmarked program. Each runs in a new process, in the environment of that program."""
