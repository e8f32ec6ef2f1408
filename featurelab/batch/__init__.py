"""The batch job: apply a spec to files and directories, and report drift."""
