"""The emdsl command."""
