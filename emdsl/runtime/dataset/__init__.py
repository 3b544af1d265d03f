"""From a user's tables to blocks of checked arrays."""
