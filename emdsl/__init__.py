"""Write a model with hidden variables; get its EM algorithm, derived and compiled."""
