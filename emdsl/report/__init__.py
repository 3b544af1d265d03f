"""A fit's page and figures."""
