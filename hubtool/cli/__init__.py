"""The command line: arguments, output and exit codes. It imports the pipeline only when a command runs."""
