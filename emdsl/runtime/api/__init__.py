"""What users call: fitters, fits, selections, their JSON and the command line."""
