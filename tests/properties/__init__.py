"""Random models, checked against an oracle that shares nothing with the compiler."""
